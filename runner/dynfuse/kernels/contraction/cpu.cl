{% extends "emit/base.cl" %}
{% import "emit/cpu.cl" as cpu with context %}
{% import "emit/partials.cl" as merges with context %}

{% block kernels %}
{# With run-time sizes, a tile's arrays have room for the largest, and its loops follow the real ones. #}
{% set height, breadth = ("REAL_TILE_M", "REAL_TILE_N") if REAL_TILE_M is defined else ("TILE_M", "TILE_N") %}
{% set depth = "depth" if PADDED_K is defined else "TILE_K" %}
#define PANEL (MICRO_VECTORS * 16)
{% if not transposed %}
#define B(k, j) load_b(ARGUMENTS, batch, (first_n + n) / PANEL, k_tile * TILE_K + (k), j)
{% endif %}
{% if packed or row_stride %}
{{ cpu.prefetch(2) }}
{% endif %}

{# `row` gives row `i` of a square, and `use` gets its column `first + i` as `lines[i]`. #}
{% macro transpose(row, use) %}
{{ type }} square[16][16] __attribute__((aligned(64)));
UNROLL for (int i = 0; i < 16; i++) vstore16({{ row }}, 0, square[i]);
_Pragma("unroll 1") for (int first = 0; first < 16; first += 4) {
  {{ type }}16 lines[4];
  {{ read_columns }}(square[0] + first, 16, lines);
  UNROLL for (int i = 0; i < 4; i++) {{ use }};
}
{%- endmacro %}
KERNEL(run) {
  const index_t tile = get_group_id(0), batch = tile / (TILES_M * TILES_N){{ " % BATCHES" if merge }};
  const index_t first_m = tile / TILES_N % TILES_M * {{ height }}, first_n = tile % TILES_N * {{ breadth }};
  const int rows = min({{ "needed_rows(ARGUMENTS, batch)" if skips_rows else "M" }} - first_m, (index_t){{ height }}), columns = min(N - first_n, (index_t){{ breadth }});
{% if skips_rows %}
  if (rows <= 0) return;
{% endif %}
  {{ type }} a[{{ "(TILE_M + 15) / 16 * 16" if transposes_a else "TILE_M" }} * TILE_K] __attribute__((aligned(64))), totals[TILE_M][TILE_N] __attribute__((aligned(64)));
{% if not packed %}
  {{ type }}16 panel[TILE_K][MICRO_VECTORS];
{% endif %}

  bool has_totals = false;
{% if merge %}
  const int first_k_tile = tile / (BATCHES * TILES_M * TILES_N) * SPLIT_K_TILES;
  for (int k_tile = first_k_tile; k_tile < min(first_k_tile + SPLIT_K_TILES, K_TILES); k_tile++) {
{% else %}
  for (int k_tile = 0; k_tile < K_TILES; k_tile++) {
{% endif %}
{% if TAPS is defined %}
    if (!has_tap(ARGUMENTS, batch, k_tile / TAP_K_TILES) && (has_totals || k_tile < K_TILES - 1)) continue;
{% endif %}
{% if PADDED_K is defined %}
    const int depth = min(PADDED_K - (index_t)k_tile * TILE_K, (index_t)TILE_K);
{% endif %}
{% if transposes_a %}
    _Pragma("unroll 1") for (int k = 0; k < {{ depth }}; k += 16)
      _Pragma("unroll 1") for (int m = 0; m < rows; m += 16) {
        {{ transpose("load_a(ARGUMENTS, batch, first_m + m, k_tile * TILE_K + k + i)", "vstore16(lines[i], 0, a + (m + first + i) * TILE_K + k)") | indent(8) }}
      }
{% else %}
    // A run is contiguous in memory. Its last vector overlaps the one before, if they don't divide it.
    for (int m = 0; m < rows; m++)
      _Pragma("unroll 1") for (int run = 0; run < {{ depth }} / RUN; run++)
        UNROLL for (int piece = 0; piece < {{ run.count }}; piece++)
          vstore{{ run.size }}(load_a(ARGUMENTS, batch, first_m + m, k_tile * (TILE_K / RUN) + run, piece), 0,
                   a + m * TILE_K + run * RUN + min(piece * {{ run.size }}, RUN - {{ run.size }}));
{% endif %}

    for (int n = 0; n < columns; n += PANEL) {
{% if transposed %}
      _Pragma("unroll 1") for (int j = 0; j < MICRO_VECTORS; j++)
        _Pragma("unroll 1") for (int k = 0; k < {{ depth }} / 16; k++) {
          {{ transpose("load_b(ARGUMENTS, batch, first_n + n + j * 16 + i, k_tile * (TILE_K / 16) + k)", "panel[k * 16 + first + i][j] = lines[i]") | indent(10) }}
        }
{% elif not packed %}
      for (int k = 0; k < {{ depth }}; k++)
        UNROLL for (int j = 0; j < MICRO_VECTORS; j++) panel[k][j] = B(k, j);
{% else %}
      // B is read in place, and the first microkernels each fetch a part of its next panel.
      const bool is_last = n + PANEL >= columns;
      global const {{ packed }} *next_panel =
        find_panel(ARGUMENTS, batch, (first_n + (is_last ? 0 : n + PANEL)) / PANEL, k_tile + is_last);
{% endif %}
{% if row_stride %}
      // The first microkernels each fetch 16 rows of the next panel.
      const bool is_last = n + PANEL >= columns;
      global const {{ b_type }} *next_rows = find_rows(ARGUMENTS, batch, first_n + (is_last && k_tile + 1 < K_TILES ? 0 : n + PANEL), (k_tile + is_last) % K_TILES);
{% set ahead = "next_rows + (min(m / MICRO_M, MICRO_VECTORS - 1) * 16 + k %% 16) * (index_t)%s + (k & ~15)" % row_stride %}
{% endif %}
      {{ cpu.microkernels(type, "totals[m + i] + n", packed, "has_totals", ahead | default(none), depth) | indent(6) }}
    }
    has_totals = true;
  }

  for (int m = 0; m < rows; m++)
    for (int vector = 0; vector < columns / {{ width }}; vector++)
      epilogue(ARGUMENTS, {{ "tile / (TILES_M * TILES_N)" if merge else "batch" }}, first_m + m, first_n / {{ width }} + vector, {{ "totals[m][vector]" if width == 1 else "vload%d(vector, totals[m])" % width }});
{% if has_tail %}
  for (int m = 0; m < rows; m++)
    _Pragma("unroll 1") for (int n = columns / {{ width }} * {{ width }}; n < columns; n++)
      epilogue_tail(ARGUMENTS, batch, first_m + m, first_n + n, totals[m][n]);
{% endif %}
}
{% if merge %}

{{ merges.sums(merge, type) }}
{% endif %}
{% endblock %}
