{% extends "base.cl" %}
{% block kernels %}
#define PANEL (BLOCK_VECTORS * 16)

KERNEL(run) {
  const index_t tile = get_group_id(0), batch = tile / (ROW_TILES * COLUMN_TILES);
  const index_t top = tile / COLUMN_TILES % ROW_TILES * TILE_ROWS, first = tile % COLUMN_TILES * TILE_COLUMNS;
  const int rows = min(ROWS - top, (index_t)TILE_ROWS), columns = min(COLUMNS - first, (index_t)TILE_COLUMNS);
  const int padded_rows = (rows + BLOCK_ROWS - 1) / BLOCK_ROWS * BLOCK_ROWS;
  // A panel of the right operand stays in the first-level cache while every row passes over it.
  {{ type }} left[TILE_ROWS][TILE_DEPTH] __attribute__((aligned(64))), totals[TILE_ROWS][TILE_COLUMNS] __attribute__((aligned(64)));
  {{ type }}16 panel[TILE_DEPTH][BLOCK_VECTORS];

  for (int step = 0; step < STEPS; step++) {
    // A run is contiguous in memory. Its last vector overlaps the one before, if they don't divide it.
    for (int row = 0; row < padded_rows; row++)
      for (int run = 0; run < TILE_DEPTH / RUN; run++)
        UNROLL for (int piece = 0; piece < {{ run.count }}; piece++)
          vstore{{ run.size }}(fetch_left(ARGUMENTS, batch, top + row, step * (TILE_DEPTH / RUN) + run, piece), 0,
                   left[row] + run * RUN + min(piece * {{ run.size }}, RUN - {{ run.size }}));

    for (int column = 0; column < columns; column += PANEL) {
      for (int k = 0; k < TILE_DEPTH; k++)
        UNROLL for (int j = 0; j < BLOCK_VECTORS; j++)
          panel[k][j] = fetch_right(ARGUMENTS, batch, (first + column) / 16 + j, step * TILE_DEPTH + k);

      for (int row = 0; row < padded_rows; row += BLOCK_ROWS) {
        {{ type }}16 sums[BLOCK_ROWS][BLOCK_VECTORS];
        UNROLL for (int i = 0; i < BLOCK_ROWS; i++)
          UNROLL for (int j = 0; j < BLOCK_VECTORS; j++) sums[i][j] = step ? vload16(j, totals[row + i] + column) : ({{ type }}16)0;
        _Pragma("unroll 2") for (int k = 0; k < TILE_DEPTH; k++)
          UNROLL for (int i = 0; i < BLOCK_ROWS; i++)
            UNROLL for (int j = 0; j < BLOCK_VECTORS; j++)
              sums[i][j] = multiply_add(({{ type }}16)left[row + i][k], panel[k][j], sums[i][j]);
        UNROLL for (int i = 0; i < BLOCK_ROWS; i++)
          UNROLL for (int j = 0; j < BLOCK_VECTORS; j++) vstore16(sums[i][j], j, totals[row + i] + column);
      }
    }
  }

  for (int row = 0; row < rows; row++)
    for (int vector = 0; vector < columns / {{ width }}; vector++)
      store_result(ARGUMENTS, batch, top + row, first / {{ width }} + vector, {{ "totals[row][vector]" if width == 1 else "vload%d(vector, totals[row])" % width }});
}
{% endblock %}
