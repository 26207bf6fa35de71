{% extends "base.cl" %}

{# Rows `m` to `m + count` of a panel of results, whose accumulators stay in registers. #}
{% macro microkernel(count) %}
{{ type }}16 acc[{{ count }}][MICRO_VECTORS];
UNROLL for (int i = 0; i < {{ count }}; i++)
  UNROLL for (int j = 0; j < MICRO_VECTORS; j++) acc[i][j] = k_tile ? vload16(j, totals[m + i] + n) : ({{ type }}16)0;
const {{ type }} *own_rows = a + m * TILE_K;
{% if packed %}
global const {{ type }} *ahead = next_panel + min(m / MICRO_M, MICRO_VECTORS - 1) * TILE_K * 16;
{% endif %}
_Pragma("unroll 1") for (int k = 0; k < TILE_K; k++) {
{% if packed %}
  PREFETCH(ahead + k * 16);
{% endif %}
  {{ type }}16 b[MICRO_VECTORS];
  UNROLL for (int j = 0; j < MICRO_VECTORS; j++) b[j] = {{ "B(k, j)" if packed else "panel[k][j]" }};
  UNROLL for (int i = 0; i < {{ count }}; i++)
    UNROLL for (int j = 0; j < MICRO_VECTORS; j++) acc[i][j] = multiply_add(({{ type }}16)own_rows[i * TILE_K + k], b[j], acc[i][j]);
}
UNROLL for (int i = 0; i < {{ count }}; i++)
  UNROLL for (int j = 0; j < MICRO_VECTORS; j++) vstore16(acc[i][j], j, totals[m + i] + n);
{%- endmacro %}

{% block kernels %}
#define PANEL (MICRO_VECTORS * 16)
#define B(k, j) load_b(ARGUMENTS, batch, (first_n + n) / PANEL, k_tile * TILE_K + (k), j)
{% if packed %}
// OpenCL's own `prefetch` is a call, and slower than none.
#ifdef __clang__
#define PREFETCH(address) __builtin_prefetch(address, 0, 2)
#else
#define PREFETCH(address)
#endif
{% endif %}

KERNEL(run) {
  const index_t tile = get_group_id(0), batch = tile / (TILES_M * TILES_N);
  const index_t first_m = tile / TILES_N % TILES_M * TILE_M, first_n = tile % TILES_N * TILE_N;
  const int rows = min(M - first_m, (index_t)TILE_M), columns = min(N - first_n, (index_t)TILE_N);
  {{ type }} a[TILE_M * TILE_K] __attribute__((aligned(64))), totals[TILE_M][TILE_N] __attribute__((aligned(64)));
{% if not packed %}
  {{ type }}16 panel[TILE_K][MICRO_VECTORS];
{% endif %}

  for (int k_tile = 0; k_tile < K_TILES; k_tile++) {
    // A run is contiguous in memory. Its last vector overlaps the one before, if they don't divide it.
    for (int m = 0; m < rows; m++)
      _Pragma("unroll 1") for (int run = 0; run < TILE_K / RUN; run++)
        UNROLL for (int piece = 0; piece < {{ run.count }}; piece++)
          vstore{{ run.size }}(load_a(ARGUMENTS, batch, first_m + m, k_tile * (TILE_K / RUN) + run, piece), 0,
                   a + m * TILE_K + run * RUN + min(piece * {{ run.size }}, RUN - {{ run.size }}));

    for (int n = 0; n < columns; n += PANEL) {
{% if not packed %}
      for (int k = 0; k < TILE_K; k++)
        UNROLL for (int j = 0; j < MICRO_VECTORS; j++) panel[k][j] = B(k, j);
{% else %}
      // B is read in place, and the first microkernels each fetch a part of its next panel.
      const bool is_last = n + PANEL >= columns;
      global const {{ type }} *next_panel =
        find_panel(ARGUMENTS, batch, (first_n + (is_last ? 0 : n + PANEL)) / PANEL, k_tile + is_last);
{% endif %}
      int m = 0;
      for (; m + MICRO_M <= rows; m += MICRO_M) {
        {{ microkernel("MICRO_M") | indent(8) }}
      }
{% if M % MICRO_M %}
      if (m < rows) {
        {{ microkernel(M % MICRO_M) | indent(8) }}
      }
{% endif %}
    }
  }

  for (int m = 0; m < rows; m++)
    for (int vector = 0; vector < columns / {{ width }}; vector++)
      epilogue(ARGUMENTS, batch, first_m + m, first_n / {{ width }} + vector, {{ "totals[m][vector]" if width == 1 else "vload%d(vector, totals[m])" % width }});
}
{% endblock %}
