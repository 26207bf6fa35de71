{% extends "contraction/tensor_core.cl" %}
{% import "contraction/promotion.cl" as promotions with context %}
{% block run %}
{% set k_tiles = "OWN_K_TILES" if ALL_K_TILES is defined or TAPS is defined else "K_TILES" %}
{% if TAPS is defined %}
#define OWN_K_TILES count_k_tiles(ARGUMENTS, work.batch)

{% elif ALL_K_TILES is defined %}
// There is always one. Knowing that, the compiler makes no path around the main loop.
#define OWN_K_TILES max(min((uint)K_TILES, (uint)(ALL_K_TILES - work.first_k_tile)), 1u)

{% endif %}
INLINE void start_copies(TENSORS, local uint4 *shared, WorkTile work) {
  const uint thread = work_item();
  UNROLL for (uint k_tile = 0; k_tile < PREFETCH_DISTANCE; k_tile++) {
    {{ "if (k_tile < OWN_K_TILES) " if k_tiles != "K_TILES" }}if (COPY_THREADS == THREADS || thread < COPY_THREADS) copy_k_tile(ARGUMENTS, shared, k_tile, work, k_tile, thread);
    COMMIT_COPIES;
  }
}

// Every warp both copies and multiplies, PREFETCH_DISTANCE K tiles apart in a ring of buffers.
KERNEL(run) {
  local uint4 shared[PIPELINE_DEPTH * BUFFER_BYTES / 16] __attribute__((aligned(1024)));
{% if hooks.staged_bytes %}
  local float8 staged[{{ (hooks.staged_bytes + 31) // 32 }}];
{% endif %}
{% if partials %}
  local int arrivals;
{% endif %}
{% if prefetches %}
  local uint sink[TILE_N / 8];
{% endif %}
{% if target.emulated %}
  DECLARE_EXCHANGE;
{% endif %}
  RESIDENT({{ tiling.resident_groups }});
{% if skips_batches %}
  if (!IS_WORK(get_group_id(0))) return;
{% endif %}
  start_copies(ARGUMENTS, shared, work_tile(get_group_id(0)));
{% if takes_turns %}
  _Pragma("unroll 1") for (uint number = get_group_id(0); IS_WORK(number); number += GROUPS) {
{% else %}
  {
    const uint number = get_group_id(0);
{% endif %}
    const WorkTile work = work_tile(number);
    const uint thread = work_item();
{% if prefetches %}
    // Or the epilogue would wait for memory, which shows in so brief a kernel.
    if (thread < TILE_N / 8) prefetch_columns(ARGUMENTS, work.batch, (work.n_tile * TILE_N + thread * 8) / {{ width_along_n }}, sink + thread);
{% endif %}
    {{ sum_type }} acc[MMAS_M][ACCUMULATORS];
    clear(acc);
{% if promotion and promotion.scaled %}
    {{ promotions.first_scales() | trim }}
{% endif %}
    _Pragma("unroll 1") for (uint k_tile = 0; k_tile < {{ k_tiles }}; k_tile++) {
      AWAIT_COPIES(PREFETCH_DISTANCE - 1);
{% if promotion and promotion.scaled %}
      {{ promotions.next_scales() | trim | indent(6) }}
{% endif %}
{% if is_hopper and not promotion %}
      start_wgmmas(acc, shared, k_tile % PIPELINE_DEPTH, thread / 128);
{% endif %}
{% set refill %}
      // The buffer that this refills was last read before the barrier above.
      const uint ahead = k_tile + PREFETCH_DISTANCE;
      if (ahead < {{ k_tiles }} && (COPY_THREADS == THREADS || thread < COPY_THREADS))
        copy_k_tile(ARGUMENTS, shared, ahead % PIPELINE_DEPTH, work, ahead, thread);
      COMMIT_COPIES;
{% endset %}
{% if is_hopper and promotion %}
  {% filter indent(6, first=true) %}
  {% call promotions.with_wgmma("k_tile % PIPELINE_DEPTH", "thread / 128") %}
{{ refill }}      WGMMA_WAIT(0);
  {% endcall %}
  {% endfilter %}
{% elif is_hopper %}
      {{ refill | trim }}
      WGMMA_WAIT({{ tiling.overlaps_mma | int }});
{% else %}
      {{ refill | trim }}
      const uint from = k_tile % PIPELINE_DEPTH * BUFFER_BYTES, lane = thread % 32;
      const uint warp_m = thread / 32 % WARPS_M * 16, warp_n = thread / 32 / WARPS_M % WARPS_N * MMAS_N * 8;
  {% if promotion %}
      {{ promotions.with_mma() | trim | indent(6) }}
  {% else %}
      UNROLL for (int slice = 0; slice < {{ tiling.tile_k_bytes // 32 }}; slice++) {
        uint4 a[MMAS_M];
        UNROLL for (int i = 0; i < MMAS_M; i++) a[i] = a_fragment(from, i * WARPS_M * 16 + warp_m, slice);
        UNROLL for (int j = 0; j < MMAS_N; j += 2) {
          const uint4 b = b_fragment(from + A_BYTES, warp_n + j * 8, slice);
          UNROLL for (int i = 0; i < MMAS_M; i++) {
            mma(acc[i] + 4 * j, a[i], b.lo);
            mma(acc[i] + 4 * j + 4, a[i], b.hi);
          }
        }
      }
  {% endif %}
{% endif %}
    }
{% if is_hopper and not promotion %}
    finish_wgmmas(acc);
{% endif %}
{% if prefetches %}
    AWAIT_PREFETCHES;
{% endif %}
{% if takes_turns %}

    // The next work tile's first operands arrive during this one's epilogue.
    barrier(CLK_LOCAL_MEM_FENCE);
    if (IS_WORK(number + GROUPS)) start_copies(ARGUMENTS, shared, work_tile(number + GROUPS));
{% endif %}
{% if partials %}

{% if SPLIT_K is string %}
    if (SPLIT_K > 1) {
{% endif %}
    // The last work-group of a tile adds every split's partial sums, in a fixed order.
{% set partial = "float4" if sum_type == "float" else "uint4" %}{# Unsigned sums wrap. #}
    global {{ partial }} *partials = (global {{ partial }} *){{ partials.name }} + (index_t)(number / SPLIT_K) * SPLIT_K * TILE_M * TILE_N / 4 + thread;
    UNROLL for (int i = 0; i < MMAS_M; i++)
      UNROLL for (int j = 0; j < MMAS_N; j++) {
        const {{ sum_type }} *own = acc[i] + 4 * j;
        partials[((number % SPLIT_K * MMAS_M + i) * MMAS_N + j) * THREADS] = ({{ partial }})(own[0], own[1], own[2], own[3]);
        UNROLL for (int e = 0; e < 4; e++) acc[i][4 * j + e] = 0;
      }
    if (!is_last_to_arrive(counters + number / SPLIT_K, SPLIT_K, &arrivals)) return;
    _Pragma("unroll {{ [128 // (MMAS_M * MMAS_N * 4), 1] | max }}") for (int split = 0; split < SPLIT_K; split++)
      UNROLL for (int i = 0; i < MMAS_M; i++)
        UNROLL for (int j = 0; j < MMAS_N; j++) {
          const {{ partial }} partial = partials[((split * MMAS_M + i) * MMAS_N + j) * THREADS];
          {{ sum_type }} *own = acc[i] + 4 * j;
          own[0] += partial.s0, own[1] += partial.s1, own[2] += partial.s2, own[3] += partial.s3;
        }
{% if SPLIT_K is string %}
    }
{% endif %}
{% endif %}
    store_tile(ARGUMENTS, acc, work{{ ", staged" if hooks.staged_bytes }}{{ ", exchange" if target.emulated }});
  }
}
{% endblock %}
