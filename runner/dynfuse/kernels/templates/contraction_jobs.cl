{# What the tensor-core contractions share: a job is one tile of the result, or one split of its depth. #}
{% extends "base.cl" %}
{% import "ptx.cl" as ptx with context %}
{% import "tiles.cl" as tiles with context %}

{% block instructions %}
{{ ptx.shuffle() if not right.interleaved or target.emulated }}
{{- ptx.arrival() if SPLITS > 1 }}
{{ ptx.work_item() }}
{{ ptx.mbarriers() if tiling.teams }}
{{- ptx.copies(tiling.cached, is_hopper) }}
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
{{ tiles.define(left, is_hopper) }}
{{ tiles.define(right, is_hopper) }}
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

INLINE void copy_step(TENSORS, local uint4 *shared, uint stage, Job job, uint step, uint thread) {
  fill_left(ARGUMENTS, shared, stage * STAGE_BYTES, job.batch, job.row_tile, job.first_step + step, thread);
  fill_right(ARGUMENTS, shared, stage * STAGE_BYTES + LEFT_BYTES, job.batch, job.column_tile, job.first_step + step, thread);
}

INLINE void clear(float sums[ROW_BLOCKS][SUMS]) {
  UNROLL for (int i = 0; i < ROW_BLOCKS; i++) {
    UNROLL for (int e = 0; e < SUMS; e++) sums[i][e] = 0;
{% if is_hopper %}
    PIN(sums[i], SUMS);
{% endif %}
  }
}

{% if is_hopper %}
INLINE void start_products(float sums[ROW_BLOCKS][SUMS], local uint4 *shared, uint stage, uint warpgroup) {
  BEGIN_PRODUCTS;
  UNROLL for (int slice = 0; slice < {{ tiling.chunks // 2 }}; slice++)
    UNROLL for (int i = 0; i < ROW_BLOCKS; i++)
      multiply(sums[i], left_descriptor(shared, stage * STAGE_BYTES, i * ROW_WARPS * 16 + warpgroup % (ROW_WARPS / 4) * 64, slice),
               right_descriptor(shared, stage * STAGE_BYTES + LEFT_BYTES, 0, slice));
  COMMIT_PRODUCTS;
}

INLINE void finish_products(float sums[ROW_BLOCKS][SUMS]) {
  AWAIT_PRODUCTS(0);
  UNROLL for (int i = 0; i < ROW_BLOCKS; i++) PIN(sums[i], SUMS);
}

{% endif %}
// A warp has summed 16 rows in each of its row blocks.
INLINE void store_tile(TENSORS, float sums[ROW_BLOCKS][SUMS], Job job{{ ", local float8 *turned" if width == 1 }}{{ ", local uint *exchange" if target.emulated }}) {
  const uint thread = work_item(), lane = thread % 32, warp = thread / 32;
  const index_t batch = job.batch, top = job.row_tile * TILE_ROWS + warp % ROW_WARPS * 16 + lane / 4;
  const index_t first = job.column_tile * TILE_COLUMNS + warp / ROW_WARPS % COLUMN_WARPS * COLUMN_BLOCKS * 8;
  UNROLL for (int block = 0; block < COLUMN_BLOCKS; block += 4)
    UNROLL for (int i = 0; i < ROW_BLOCKS; i++)
      UNROLL for (int lower = 0; lower < 2; lower++) {
        const index_t row = top + i * ROW_WARPS * 16 + lower * 8;
        {{ tiles.store_columns("sums[i] + 4 * block", "lower", "row", "first + block * 8", right.interleaved, width, turns=width == 1) | trim | indent(8) }}
      }
}

{% if tiling.staged %}
KERNEL(stage) { stage_chunk(ARGUMENTS, get_global_id(0)); }

{% endif %}
{% block run %}{% endblock %}
{% endblock %}
