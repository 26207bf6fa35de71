{% extends "contraction/tensor_core.cl" %}
{% import "contraction/promotion.cl" as promotions with context %}
{% block run %}
#define CONSUMER_THREADS (WARPS_M * 32)
#define K_TILES_OF(number) {{ "count_k_tiles(ARGUMENTS, work_tile(number).batch)" if TAPS is defined else "K_TILES" }}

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
    init_barrier(full + get_local_id(0), {{ "2 * " if not is_asynchronous }}COPY_THREADS);
    init_barrier(empty + get_local_id(0), WARPS_M);
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  uint warpgroup;  // Through a shuffle, so that the compiler knows it to be the same in a whole warp.
  asm volatile("shfl.sync.idx.b32 %0, %1, 0, 31, -1;" : "=r"(warpgroup) : "r"((uint)get_local_id(0) / 128));

  if (warpgroup == CONSUMERS * CONSUMER_THREADS / 128) {
{% if register_split %}
    asm volatile("{{ HOPPER }}setmaxnreg.dec.sync.aligned.u32 {{ register_split[0] }};");
{% endif %}
    uint buffer = 0, phase = 1;
    _Pragma("unroll 1") for (uint number = get_group_id(0); IS_WORK(number); number += GROUPS) {
      const WorkTile work = work_tile(number);
      const uint thread = work_item();
      _Pragma("unroll 1") for (uint k_tile = 0; k_tile < K_TILES_OF(number); k_tile++) {
        await_phase(empty + buffer, phase);
        copy_k_tile(ARGUMENTS, shared, buffer, work, k_tile, thread);
        arrive_after_copies(full + buffer);
{% if not is_asynchronous %}
        arrive(full + buffer);  // for the chunks that were stored from registers
{% endif %}
        if (++buffer == PIPELINE_DEPTH) buffer = 0, phase ^= 1;
      }
    }
    asm volatile("cp.async.wait_all;");
  } else {
{% if register_split %}
    asm volatile("{{ HOPPER }}setmaxnreg.inc.sync.aligned.u32 {{ register_split[1] }};");
{% endif %}
    const uint consumer = {{ 0 if promotion and CONSUMERS == 1 else "warpgroup / (CONSUMER_THREADS / 128)" }};
    const bool is_first_lane = get_local_id(0) % 32 == 0;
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
      Scales {{ promotions.load_scales(0) }}
{% endif %}
{% if CONSUMERS > 1 %}
      // A phase is one bit, so a consumer may not look at the buffers until the other has passed its last K tile.
      if (turn) asm volatile("bar.sync %0, %1;" :: "r"(1 + consumer), "n"(2 * CONSUMER_THREADS) : "memory");
{% endif %}
{% set await_buffer = 'await_phase(full + buffer, phase);\nasm volatile("fence.proxy.async.shared::cta;" ::: "memory");' %}
{% if promotion %}
      {{ await_buffer | indent(6) }}
{% endif %}
      _Pragma("unroll 1") for (uint k_tile = 0; k_tile < K_TILES_OF(number); k_tile++) {
{% if promotion %}
  {% if promotion.scaled %}
        Scales scales = next_scales;
        {{ promotions.load_scales("k_tile + 1") }}
  {% endif %}
        previous = buffer;
        if (++buffer == PIPELINE_DEPTH) buffer = 0, phase ^= 1;
  {% filter indent(8, first=true) %}
  {% call promotions.with_wgmma("previous", "warpgroup") %}
      // The next buffer's fence is slow, so the products hide it.
      if (k_tile + 1 < K_TILES_OF(number)) {
        {{ await_buffer | indent(8) }}
      }
      WGMMA_WAIT(0);
      if (is_first_lane) arrive(empty + previous);
  {% endcall %}
  {% endfilter %}
{% else %}
        {{ await_buffer | indent(8) }}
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
