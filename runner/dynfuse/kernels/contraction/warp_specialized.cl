{% extends "contraction/tensor_core.cl" %}
{% import "contraction/promotion.cl" as promotions with context %}
{% block run %}
#define CONSUMER_THREADS (WARPS_M * 32)
#define K_TILES_OF(number) {{ "count_k_tiles(ARGUMENTS, work_tile(number).batch)" if TAPS is defined else "K_TILES" }}
{% if promotion %}
// A consumer that promotes has no time for the fence, which also waits for its scales. So the producer takes it, this many
// K tiles after it began their copies. A consumer waits for the next K tile before it releases one, so more would deadlock.
#define PENDING (PIPELINE_DEPTH - 2)
#define FENCE_COPIES(pending) asm volatile("cp.async.wait_group %0; fence.proxy.async.shared::cta;" :: "n"(pending) : "memory")
{% endif %}

// The producer warpgroup only copies, and runs on into the next work tile. Consumers only multiply and store.
// Two consumers take work tiles in turn, so one's epilogue overlaps the other's main loop.
KERNEL(run) {
  local uint4 shared[PIPELINE_DEPTH * BUFFER_BYTES / 16] __attribute__((aligned(1024)));
{% if hooks.staged_bytes %}
  local float8 staged[{{ (hooks.staged_bytes + 31) // 32 }}];
{% endif %}
  local ulong full[PIPELINE_DEPTH], empty[PIPELINE_DEPTH];
  RESIDENT(1);
  if (get_local_id(0) < PIPELINE_DEPTH) {
    init_barrier(full + get_local_id(0), {{ "2 * " if not (is_asynchronous or promotion) }}COPY_THREADS);
    init_barrier(empty + get_local_id(0), WARPS_M);
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  uint warpgroup;  // Through a shuffle, so that the compiler knows it to be the same in a whole warp.
  asm volatile("shfl.sync.idx.b32 %0, %1, 0, 31, -1;" : "=r"(warpgroup) : "r"((uint)get_local_id(0) / 128));

  if (warpgroup == CONSUMERS * CONSUMER_THREADS / 128) {
{% if register_split %}
    asm volatile("{{ HOPPER }}setmaxnreg.dec.sync.aligned.u32 {{ register_split[0] }};");
{% endif %}
    uint buffer = 0, phase = 1{{ ", copied = 0" if promotion }};
    _Pragma("unroll 1") for (uint number = get_group_id(0); IS_WORK(number); number += GROUPS) {
      const WorkTile work = work_tile(number);
      const uint thread = work_item();
      _Pragma("unroll 1") for (uint k_tile = 0; k_tile < K_TILES_OF(number); k_tile++) {
        await_phase(empty + buffer, phase);
        copy_k_tile(ARGUMENTS, shared, buffer, work, k_tile, thread);
{% if promotion %}
        COMMIT_COPIES;
        FENCE_COPIES(PENDING);
        if (copied++ >= PENDING) arrive(full + (buffer + PIPELINE_DEPTH - PENDING) % PIPELINE_DEPTH);
{% else %}
        arrive_after_copies(full + buffer);
  {% if not is_asynchronous %}
        arrive(full + buffer);  // for the chunks that were stored from registers
  {% endif %}
{% endif %}
        if (++buffer == PIPELINE_DEPTH) buffer = 0, phase ^= 1;
      }
    }
{% if promotion %}
    FENCE_COPIES(0);
    for (uint each = copied - min(copied, (uint)PENDING); each < copied; each++) arrive(full + each % PIPELINE_DEPTH);
{% else %}
    asm volatile("cp.async.wait_all;");
{% endif %}
  } else {
{% if register_split %}
    asm volatile("{{ HOPPER }}setmaxnreg.inc.sync.aligned.u32 {{ register_split[1] }};");
{% endif %}
    const uint consumer = {{ 0 if promotion and CONSUMERS == 1 else "warpgroup / (CONSUMER_THREADS / 128)" }};
{% if promotion %}
    // Through shuffles, or the assembler would read special registers for them in the middle of every promotion.
    uint is_first_lane, address;
    asm volatile("shfl.sync.bfly.b32 %0, %1, 0, 31, -1;" : "=r"(is_first_lane) : "r"((uint)(get_local_id(0) % 32 == 0)));
    asm volatile("shfl.sync.idx.b32 %0, %1, 0, 31, -1;" : "=r"(address) : "r"((uint)(size_t)empty));
    local ulong *empties = (local ulong *)(size_t)address;
{% else %}
    const bool is_first_lane = get_local_id(0) % 32 == 0;
{% endif %}
{% if TAPS is defined %}
    uint passed = consumer ? K_TILES_OF(get_group_id(0)) : 0;  // K tiles, by both consumers.
{% endif %}
    _Pragma("unroll 1") for (uint turn = consumer; IS_WORK(get_group_id(0) + turn * GROUPS); turn += CONSUMERS) {
      const uint number = get_group_id(0) + turn * GROUPS;
{% set passed = "passed" if TAPS is defined else "turn * K_TILES" %}
      uint buffer = {{ passed }} % PIPELINE_DEPTH, phase = {{ passed }} / PIPELINE_DEPTH % 2, previous = 0;
{% if TAPS is defined %}
      UNROLL for (uint later = 0; later < CONSUMERS; later++) passed += K_TILES_OF(number + later * GROUPS);
{% endif %}
      {{ sum_type }} acc[MMAS_M][ACCUMULATORS];
      clear(acc);
{% if promotion and promotion.scaled %}
      const WorkTile work = work_tile(number);
      {{ promotions.first_scales() | trim }}
{% endif %}
{% if CONSUMERS > 1 %}
      // A phase is one bit, so a consumer may not look at the buffers until the other has passed its last K tile.
      if (turn) asm volatile("bar.sync %0, %1;" :: "r"(1 + consumer), "n"(2 * CONSUMER_THREADS) : "memory");
{% endif %}
{% if promotion %}
      await_phase(full + buffer, phase);
{% endif %}
      _Pragma("unroll 1") for (uint k_tile = 0; k_tile < K_TILES_OF(number); k_tile++) {
{% if promotion %}
  {% if promotion.scaled %}
        {{ promotions.next_scales() | trim | indent(8) }}
  {% endif %}
        previous = buffer;
        if (++buffer == PIPELINE_DEPTH) buffer = 0, phase ^= 1;
  {% filter indent(8, first=true) %}
  {% call promotions.with_wgmma("previous", "warpgroup") %}
      if (k_tile + 1 < K_TILES_OF(number)) await_phase(full + buffer, phase);
      WGMMA_WAIT(0);
      if (is_first_lane) arrive(empties + previous);
  {% endcall %}
  {% endfilter %}
{% else %}
        await_phase(full + buffer, phase);
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        start_wgmmas(acc, shared, buffer, warpgroup);
        WGMMA_WAIT(1);
        if (k_tile && is_first_lane) arrive(empty + previous);
        previous = buffer;
        if (++buffer == PIPELINE_DEPTH) buffer = 0, phase ^= 1;
{% endif %}
      }
{% if CONSUMERS > 1 %}
      if (IS_WORK(number + GROUPS)) asm volatile("bar.arrive %0, %1;" :: "r"(2 - consumer), "n"(2 * CONSUMER_THREADS) : "memory");
{% endif %}
{% if not promotion %}
      finish_wgmmas(acc);
      if (is_first_lane) arrive(empty + previous);
{% endif %}
      store_tile(ARGUMENTS, acc, work_tile(number){{ ", staged" if hooks.staged_bytes }});
    }
  }
}
{% endblock %}
