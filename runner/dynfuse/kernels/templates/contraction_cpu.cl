{% extends "base.cl" %}
{% block kernels %}
#define PANEL (MICRO_VECTORS * 16)

KERNEL(run) {
  const index_t tile = get_group_id(0), batch = tile / (TILES_M * TILES_N);
  const index_t first_m = tile / TILES_N % TILES_M * TILE_M, first_n = tile % TILES_N * TILE_N;
  const int rows = min(M - first_m, (index_t)TILE_M), columns = min(N - first_n, (index_t)TILE_N);
  const int padded_rows = (rows + MICRO_M - 1) / MICRO_M * MICRO_M;
  // A panel of B stays in the first-level cache while every row of A passes over it.
  {{ type }} a[TILE_M][TILE_K] __attribute__((aligned(64))), totals[TILE_M][TILE_N] __attribute__((aligned(64)));
  {{ type }}16 panel[TILE_K][MICRO_VECTORS];

  for (int k_tile = 0; k_tile < K_TILES; k_tile++) {
    // A run is contiguous in memory. Its last vector overlaps the one before, if they don't divide it.
    for (int m = 0; m < padded_rows; m++)
      for (int run = 0; run < TILE_K / RUN; run++)
        UNROLL for (int piece = 0; piece < {{ run.count }}; piece++)
          vstore{{ run.size }}(load_a(ARGUMENTS, batch, first_m + m, k_tile * (TILE_K / RUN) + run, piece), 0,
                   a[m] + run * RUN + min(piece * {{ run.size }}, RUN - {{ run.size }}));

    for (int n = 0; n < columns; n += PANEL) {
      for (int k = 0; k < TILE_K; k++)
        UNROLL for (int j = 0; j < MICRO_VECTORS; j++)
          panel[k][j] = load_b(ARGUMENTS, batch, (first_n + n) / 16 + j, k_tile * TILE_K + k);

      // The microkernel, whose accumulators stay in registers.
      for (int m = 0; m < padded_rows; m += MICRO_M) {
        {{ type }}16 acc[MICRO_M][MICRO_VECTORS];
        UNROLL for (int i = 0; i < MICRO_M; i++)
          UNROLL for (int j = 0; j < MICRO_VECTORS; j++) acc[i][j] = k_tile ? vload16(j, totals[m + i] + n) : ({{ type }}16)0;
        _Pragma("unroll 2") for (int k = 0; k < TILE_K; k++)
          UNROLL for (int i = 0; i < MICRO_M; i++)
            UNROLL for (int j = 0; j < MICRO_VECTORS; j++)
              acc[i][j] = multiply_add(({{ type }}16)a[m + i][k], panel[k][j], acc[i][j]);
        UNROLL for (int i = 0; i < MICRO_M; i++)
          UNROLL for (int j = 0; j < MICRO_VECTORS; j++) vstore16(acc[i][j], j, totals[m + i] + n);
      }
    }
  }

  for (int m = 0; m < rows; m++)
    for (int vector = 0; vector < columns / {{ width }}; vector++)
      epilogue(ARGUMENTS, batch, first_m + m, first_n / {{ width }} + vector, {{ "totals[m][vector]" if width == 1 else "vload%d(vector, totals[m])" % width }});
}
{% endblock %}
