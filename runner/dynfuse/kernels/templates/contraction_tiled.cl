{% extends "base.cl" %}
{% import "ptx.cl" as ptx with context %}
{% import "tiles.cl" as tiles with context %}

{% block instructions %}{{ ptx.work_item() if target.has_ptx }}{% endblock %}

{# An operand's next tile goes to registers while this one is multiplied, and then to local memory, depth first. #}
{% macro define_staging(name, sides) %}
{% set count = name | upper ~ "_QUADS" %}
#define {{ count }} ({{ sides }} * TILE_DEPTH / 4)
INLINE void stage_{{ name }}(TENSORS, {{ type }}4 *staged, index_t batch, index_t tile, index_t step) {
  UNROLL for (int first = 0; first < {{ count }}; first += THREADS) {
    const uint quartet = (first + get_local_id(0) % THREADS) % {{ count }};
  {% if along_side[name] %}
    staged[first / THREADS] = fetch_{{ name }}(ARGUMENTS, batch, tile, step, quartet % ({{ sides }} / 4), quartet / ({{ sides }} / 4));
  {% else %}
    staged[first / THREADS] = fetch_{{ name }}(ARGUMENTS, batch, tile, step, quartet / (TILE_DEPTH / 4), quartet % (TILE_DEPTH / 4));
  {% endif %}
  }
}

INLINE void share_{{ name }}(local {{ type }}4 (*tile)[{{ sides }} / 4 + 1], const {{ type }}4 *staged) {
  UNROLL for (int first = 0; first < {{ count }}; first += THREADS) {
    const uint quartet = first + get_local_id(0) % THREADS;
    const {{ type }}4 values = staged[first / THREADS];
    if (quartet >= {{ count }}) break;
  {% if along_side[name] %}
    tile[quartet / ({{ sides }} / 4)][quartet % ({{ sides }} / 4)] = values;
  {% else %}
    {% for lane in range(4) %}
    ((local {{ type }} *)tile[quartet % (TILE_DEPTH / 4) * 4 + {{ lane }}])[quartet / (TILE_DEPTH / 4)] = values.s{{ lane }};
    {% endfor %}
  {% endif %}
  }
}
{% endmacro %}

{% block kernels %}
{{ define_staging("left", "TILE_ROWS") }}
{{ define_staging("right", "TILE_COLUMNS") }}
#define ROW_THREADS (TILE_ROWS / BLOCK_ROWS)
#define COLUMN_THREADS (TILE_COLUMNS / BLOCK_COLUMNS)

INLINE void read_block({{ type }} *values, int count, local const {{ type }}4 *quads, int stride) {
  UNROLL for (int i = 0; i < count; i += 4) {
    const {{ type }}4 quartet = quads[i / 4 * stride];
    values[i] = quartet.s0, values[i + 1] = quartet.s1, values[i + 2] = quartet.s2, values[i + 3] = quartet.s3;
  }
}

INLINE void finish(TENSORS, index_t tile, int row, int column, {{ type }}4 result) {
  const index_t batch = tile / (ROW_TILES * COLUMN_TILES);
  const index_t top = tile / COLUMN_TILES % ROW_TILES * TILE_ROWS, first = tile % COLUMN_TILES * TILE_COLUMNS;
  {{ tiles.store_vector("result", 4, width, "top + row", "first + column") | trim | indent(2) }}
}

KERNEL(run) {
  local {{ type }}4 left[2][TILE_DEPTH][TILE_ROWS / 4 + 1], right[2][TILE_DEPTH][TILE_COLUMNS / 4 + 1];
{% if target.has_ptx %}
  RESIDENT({{ resident }});
{% endif %}
  const index_t tile = get_group_id(0) % TILES, split = get_group_id(0) / TILES;
  const index_t batch = tile / (ROW_TILES * COLUMN_TILES), row_tile = tile / COLUMN_TILES % ROW_TILES, column_tile = tile % COLUMN_TILES;
  // 32 neighbours cover 4 by 8 blocks, so they read few distinct values. A block is 4x4 pieces spread over the tile.
  const uint thread = get_local_id(0);
  const uint y = thread / 8 % ROW_THREADS, x = thread / (8 * ROW_THREADS) * 8 + thread % 8;

  {{ type }} sums[BLOCK_ROWS][BLOCK_COLUMNS];
  UNROLL for (int i = 0; i < BLOCK_ROWS; i++)
    UNROLL for (int j = 0; j < BLOCK_COLUMNS; j++) sums[i][j] = 0;
  {{ type }}4 next_left[(LEFT_QUADS + THREADS - 1) / THREADS], next_right[(RIGHT_QUADS + THREADS - 1) / THREADS];
  {{ type }} a[2][BLOCK_ROWS], b[2][BLOCK_COLUMNS];
  stage_left(ARGUMENTS, next_left, batch, row_tile, split * STEPS);
  stage_right(ARGUMENTS, next_right, batch, column_tile, split * STEPS);
  share_left(left[0], next_left);
  share_right(right[0], next_right);
  barrier(CLK_LOCAL_MEM_FENCE);
  read_block(a[0], BLOCK_ROWS, left[0][0] + y, ROW_THREADS);
  read_block(b[0], BLOCK_COLUMNS, right[0][0] + x, COLUMN_THREADS);

  // Operands are read one k ahead of their use, so that no multiplication waits for memory or for the barrier.
  _Pragma("unroll 1") for (int step = 0; step < STEPS; step++) {
    const index_t next = split * STEPS + min(step + 1, STEPS - 1);
    stage_left(ARGUMENTS, next_left, batch, row_tile, next);
    stage_right(ARGUMENTS, next_right, batch, column_tile, next);
    UNROLL for (int k = 0; k < TILE_DEPTH; k++) {
      const int ahead = (k + 1) % TILE_DEPTH, buffer = (step + (ahead == 0)) & 1;
      if (ahead == 0) {
        share_left(left[buffer], next_left);
        share_right(right[buffer], next_right);
        barrier(CLK_LOCAL_MEM_FENCE);
      }
      read_block(a[ahead % 2], BLOCK_ROWS, left[buffer][ahead] + y, ROW_THREADS);
      read_block(b[ahead % 2], BLOCK_COLUMNS, right[buffer][ahead] + x, COLUMN_THREADS);
      // Back and forth, so that each multiplication shares an operand register with the one before.
      UNROLL for (int j = 0; j < BLOCK_COLUMNS; j++)
        UNROLL for (int turn = 0; turn < BLOCK_ROWS; turn++) {
          const int i = j % 2 ? BLOCK_ROWS - 1 - turn : turn;
          sums[i][j] = multiply_add(a[k % 2][i], b[k % 2][j], sums[i][j]);
        }
    }
  }

  UNROLL for (int i = 0; i < BLOCK_ROWS; i++)
    UNROLL for (int j = 0; j < BLOCK_COLUMNS; j += 4) {
      const int row = (i / 4 * ROW_THREADS + y) * 4 + i % 4, column = (j / 4 * COLUMN_THREADS + x) * 4;
      const {{ type }}4 result = ({{ type }}4)(sums[i][j], sums[i][j + 1], sums[i][j + 2], sums[i][j + 3]);
{% if SPLITS > 1 %}
      ((global {{ type }}4 *)partials0)[((get_group_id(0) * TILE_ROWS + row) * TILE_COLUMNS + column) / 4] = result;
{% else %}
      finish(ARGUMENTS, tile, row, column, result);
{% endif %}
    }
}
{% if SPLITS > 1 %}

KERNEL(add_splits) {
  const index_t quartet = get_global_id(0), element = quartet * 4;
  {{ type }}4 total = 0;
  for (int split = 0; split < SPLITS; split++) {
    const {{ type }}4 share = ((global {{ type }}4 *)partials0)[split * (TILES * TILE_ROWS * TILE_COLUMNS / 4) + quartet];
    total = ({{ type }}4)({% for lane in range(4) %}multiply_add(share.s{{ lane }}, 1, total.s{{ lane }}){{ ", " if not loop.last }}{% endfor %});
  }
  finish(ARGUMENTS, element / (TILE_ROWS * TILE_COLUMNS), element / TILE_COLUMNS % TILE_ROWS, element % TILE_COLUMNS, total);
}
{% endif %}
{% endblock %}
