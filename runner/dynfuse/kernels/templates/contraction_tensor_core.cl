{% extends "contraction_jobs.cl" %}
{% block run %}
INLINE void start_copies(TENSORS, local uint4 *shared, Job job) {
  const uint thread = work_item();
  UNROLL for (uint step = 0; step < AHEAD; step++) {
    if (COPY_THREADS == THREADS || thread < COPY_THREADS) copy_step(ARGUMENTS, shared, step, job, step, thread);
    COMMIT_COPIES;
  }
}

// Every warp both copies and multiplies, AHEAD steps apart in a ring of stages.
KERNEL(run) {
  local uint4 shared[STAGES * STAGE_BYTES / 16] __attribute__((aligned(1024)));
{% if width == 1 %}
  local float8 turned[THREADS];
{% endif %}
{% if SPLITS > 1 %}
  local int arrivals;
{% endif %}
{% if target.emulated %}
  DECLARE_EXCHANGE;
{% endif %}
  RESIDENT({{ tiling.resident }});
  start_copies(ARGUMENTS, shared, locate(get_group_id(0)));
{% if GROUPS < JOBS %}
  _Pragma("unroll 1") for (uint number = get_group_id(0); number < JOBS; number += GROUPS) {
{% else %}
  {
    const uint number = get_group_id(0);
{% endif %}
    const Job job = locate(number);
    const uint thread = work_item();
    float sums[ROW_BLOCKS][SUMS];
    clear(sums);
    _Pragma("unroll 1") for (uint step = 0; step < STEPS; step++) {
      AWAIT_COPIES(AHEAD - 1);
{% if is_hopper %}
      start_products(sums, shared, step % STAGES, thread / 128);
{% endif %}
      // The stage that this refills was last read before the barrier above.
      if (step + AHEAD < STEPS && (COPY_THREADS == THREADS || thread < COPY_THREADS))
        copy_step(ARGUMENTS, shared, (step + AHEAD) % STAGES, job, step + AHEAD, thread);
      COMMIT_COPIES;
{% if is_hopper %}
      AWAIT_PRODUCTS({{ tiling.in_flight }});
{% else %}
      const uint from = step % STAGES * STAGE_BYTES, lane = thread % 32, warp_row = thread / 32 % ROW_WARPS * 16;
      const uint warp_column = thread / 32 / ROW_WARPS % COLUMN_WARPS * COLUMN_BLOCKS * 8;
      UNROLL for (int slice = 0; slice < {{ tiling.chunks // 2 }}; slice++) {
        uint4 a[ROW_BLOCKS];
        UNROLL for (int i = 0; i < ROW_BLOCKS; i++) a[i] = left_fragment(from, i * ROW_WARPS * 16 + warp_row, slice);
        UNROLL for (int j = 0; j < COLUMN_BLOCKS; j += 2) {
          const uint4 b = right_fragment(from + LEFT_BYTES, warp_column + j * 8, slice);
          UNROLL for (int i = 0; i < ROW_BLOCKS; i++) {
            mma(sums[i] + 4 * j, a[i], b.lo);
            mma(sums[i] + 4 * j + 4, a[i], b.hi);
          }
        }
      }
{% endif %}
    }
{% if is_hopper %}
    finish_products(sums);
{% endif %}
{% if GROUPS < JOBS %}

    // The next job's first tiles arrive during this one's epilogue.
    barrier(CLK_LOCAL_MEM_FENCE);
    if (number + GROUPS < JOBS) start_copies(ARGUMENTS, shared, locate(number + GROUPS));
{% endif %}
{% if SPLITS > 1 %}

    // The last work-group of a tile adds every split's sums, in a fixed order.
    global float4 *shares = (global float4 *){{ shares.name }} + (index_t)(number / SPLITS) * SPLITS * TILE_ROWS * TILE_COLUMNS / 4 + thread;
    UNROLL for (int i = 0; i < ROW_BLOCKS; i++)
      UNROLL for (int j = 0; j < COLUMN_BLOCKS; j++) {
        const float *own = sums[i] + 4 * j;
        shares[((number % SPLITS * ROW_BLOCKS + i) * COLUMN_BLOCKS + j) * THREADS] = (float4)(own[0], own[1], own[2], own[3]);
        UNROLL for (int e = 0; e < 4; e++) sums[i][4 * j + e] = 0;
      }
    if (!is_last_to_arrive(counters + number / SPLITS, SPLITS, &arrivals)) return;
    _Pragma("unroll {{ [128 // (ROW_BLOCKS * COLUMN_BLOCKS * 4), 1] | max }}") for (int split = 0; split < SPLITS; split++)
      UNROLL for (int i = 0; i < ROW_BLOCKS; i++)
        UNROLL for (int j = 0; j < COLUMN_BLOCKS; j++) {
          const float4 share = shares[((split * ROW_BLOCKS + i) * COLUMN_BLOCKS + j) * THREADS];
          float *own = sums[i] + 4 * j;
          own[0] += share.s0, own[1] += share.s1, own[2] += share.s2, own[3] += share.s3;
        }
{% endif %}
    store_tile(ARGUMENTS, sums, job{{ ", turned" if width == 1 }}{{ ", exchange" if target.emulated }});
  }
}
{% endblock %}
