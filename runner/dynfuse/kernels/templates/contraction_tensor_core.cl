{% extends "base.cl" %}
{% import "ptx.cl" as ptx with context %}
{% import "tiles.cl" as tiles with context %}

{% block instructions %}
{{ ptx.shuffle() if not right.interleaved or target.emulated }}
{{- ptx.arrival() if SPLITS > 1 }}
{{ ptx.copies(tiling.cached, is_hopper) }}
{% if is_hopper %}
{{ ptx.wgmma_ordering() }}
{{ ptx.wgmma("multiply", type, left, right) }}
{% else %}
{% for transposed in [left.transposed, right.transposed] | unique %}
{{ ptx.load_matrices(transposed) }}
{% endfor %}
{{ ptx.mma(type) }}
{% endif %}
{% endblock %}

{% block kernels %}
{{ tiles.define(left, is_hopper, true) }}
{{ tiles.define(right, is_hopper, false) }}
#define STAGE_BYTES (LEFT_BYTES + RIGHT_BYTES)
#define SUMS (COLUMN_BLOCKS * 4)
#define BAND {{ 8 if COLUMN_TILES > 8 else 1 }}

typedef struct { index_t batch, row_tile, column_tile, first_step; } Job;

// Jobs run down bands of row tiles, so those that run together share their operands in the L2 cache.
INLINE Job locate(uint job) {
  const uint tile = job / SPLITS % (ROW_TILES * COLUMN_TILES);
  const uint top = tile / (BAND * COLUMN_TILES) * BAND, within = tile % (BAND * COLUMN_TILES);
  const uint height = ROW_TILES % BAND ? min((uint)BAND, ROW_TILES - top) : BAND;
  const Job located = {job / SPLITS / (ROW_TILES * COLUMN_TILES), top + within % height, within / height, job % SPLITS * STEPS};
  return located;
}

INLINE void copy_step(TENSORS, local uint4 *shared, Job job, uint step) {
  const uint to = step % STAGES * STAGE_BYTES;
  copy_left(ARGUMENTS, shared, to, job.batch, job.row_tile, job.first_step + step);
  copy_right(ARGUMENTS, shared, to + LEFT_BYTES, job.batch, job.column_tile, job.first_step + step);
}

INLINE void start_copies(TENSORS, local uint4 *shared, Job job) {
  UNROLL for (uint step = 0; step < AHEAD; step++) {
    copy_step(ARGUMENTS, shared, job, step);
    COMMIT_COPIES;
  }
}

KERNEL run(TENSORS) {
  local uint4 shared[STAGES * STAGE_BYTES / 16] __attribute__((aligned(1024)));
{% if SPLITS > 1 %}
  local int arrivals;
{% endif %}
{% if target.emulated %}
  DECLARE_EXCHANGE;
{% endif %}
  const uint thread = get_local_id(0), lane = thread % 32, warp = thread / 32;
  // A warp sums 16 rows in each of its row blocks.
  const uint warp_row = warp % ROW_WARPS * 16, warp_column = warp / ROW_WARPS % COLUMN_WARPS * COLUMN_BLOCKS * 8;

  start_copies(ARGUMENTS, shared, locate(get_group_id(0)));
{% if GROUPS < JOBS %}
  _Pragma("unroll 1") for (uint number = get_group_id(0); number < JOBS; number += GROUPS) {
{% else %}
  {
    const uint number = get_group_id(0);
{% endif %}
    const Job job = locate(number);
    float sums[ROW_BLOCKS][SUMS];
    UNROLL for (int i = 0; i < ROW_BLOCKS; i++) {
      UNROLL for (int e = 0; e < SUMS; e++) sums[i][e] = 0;
{% if is_hopper %}
      PIN(sums[i], SUMS);
{% endif %}
    }

    _Pragma("unroll 1") for (uint step = 0; step < STEPS; step++) {
      AWAIT_COPIES(AHEAD - 1);
      const uint from = step % STAGES * STAGE_BYTES;
{% if is_hopper %}
      BEGIN_PRODUCTS;
      UNROLL for (int slice = 0; slice < {{ tiling.chunks // 2 }}; slice++)
        UNROLL for (int i = 0; i < ROW_BLOCKS; i++)
          multiply(sums[i], left_descriptor(shared, from, i * ROW_WARPS * 16 + warp / 4 * 64, slice),
                   right_descriptor(shared, from + LEFT_BYTES, 0, slice));
      COMMIT_PRODUCTS;
{% endif %}
      // The stage that this refills was last read before the barrier above.
      if (step + AHEAD < STEPS) copy_step(ARGUMENTS, shared, job, step + AHEAD);
      COMMIT_COPIES;
{% if is_hopper %}
      AWAIT_PRODUCTS({{ tiling.in_flight }});
{% else %}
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
    AWAIT_PRODUCTS(0);
    UNROLL for (int i = 0; i < ROW_BLOCKS; i++) PIN(sums[i], SUMS);
{% endif %}
{% if GROUPS < JOBS %}

    // The next job's first tiles arrive during this one's epilogue.
    barrier(CLK_LOCAL_MEM_FENCE);
    if (number + GROUPS < JOBS) start_copies(ARGUMENTS, shared, locate(number + GROUPS));
{% endif %}
{% if SPLITS > 1 %}

    // The last work-group of a tile adds every split's sums, in a fixed order.
    global float4 *shares = (global float4 *)partials0 + (index_t)(number / SPLITS) * SPLITS * TILE_ROWS * TILE_COLUMNS / 4 + thread;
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

    const index_t batch = job.batch, top = job.row_tile * TILE_ROWS + warp_row + lane / 4;
    const index_t first = job.column_tile * TILE_COLUMNS + warp_column;
    UNROLL for (int i = 0; i < ROW_BLOCKS; i++)
      UNROLL for (int lower = 0; lower < 2; lower++)
        UNROLL for (int block = 0; block < COLUMN_BLOCKS; block += 4) {
          const index_t row = top + i * ROW_WARPS * 16 + lower * 8;
          {{ tiles.store_columns("sums[i] + 4 * block", "lower", "row", "first + block * 8", right.interleaved, width) | trim | indent(10) }}
        }
  }
}
{% endblock %}
