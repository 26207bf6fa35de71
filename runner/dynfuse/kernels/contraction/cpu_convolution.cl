{% import "emit/cpu.cl" as cpu with context %}

{# `store_line` takes `count` neighbouring pixels, which each have TILE_N results, of which so many are `left`.
   It stores STORED_COLUMNS of those at most. A vector that would overhang overlaps the one before it. #}
{% macro store_line(epilogue) %}
{% set width = epilogue.width %}
#define STORED_COLUMNS {{ 4 if epilogue.is_planar else "TILE_N" }}
INLINE void store_line(TENSORS, index_t batch, index_t line, index_t first_x, int count, index_t n, int left, const {{ type }} *results) {
{% if epilogue.is_planar %}
  store_columns(ARGUMENTS, batch, line, first_x, count, n, min(left, STORED_COLUMNS), results, TILE_N);
{% else %}
  _Pragma("unroll 1") for (int x = 0; x < count; x++)
    _Pragma("unroll 1") for (int start = 0; start < left; start += {{ width }}) {
      const int column = min(start, left - {{ width }});
      store(ARGUMENTS, batch, line, first_x + x, n + column, {{ cpu.read(width, "results + x * TILE_N + column") }});
    }
{% endif %}
}
{%- endmacro %}
