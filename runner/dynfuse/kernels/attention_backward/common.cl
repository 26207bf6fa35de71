{# Which rows of the scores a work-group takes, and which of their columns. #}
{% extends "emit/base.cl" %}

{% block kernels %}
// The columns that a causal mask leaves to a row.
#define FIRST_COLUMN(row) {{ "((index_t)(row) - (CAUSAL_OFFSET))" if is_causal and by_key else "((index_t)0)" }}
#define LAST_COLUMN(row) {{ "min((index_t)COLUMNS - 1, (index_t)(row) + (CAUSAL_OFFSET))" if is_causal and not by_key else "((index_t)COLUMNS - 1)" }}
{% set tests = ["((column) < FIRST_COLUMN(row))"] * (is_causal and by_key) + ["((column) > LAST_COLUMN(row))"] * (is_ragged or is_causal and not by_key) %}
#define IS_HIDDEN(row, column) ({{ tests | join(" | ") or "false" }})
#define SCORE_GRADIENT(weight, difference) ({{ "(weight) == 0 ? 0 : " if reads_cache }}(weight) * (difference))

typedef struct { index_t batch, tile; int first_tile, end_tile; } Work;

// In each band of heads, the rows with the most columns go first. Every work-group has a tile of columns.
INLINE Work own_work(TENSORS) {
  const uint number = get_group_id(0), rank = number / BAND % ROW_TILES;
  const index_t batch = number / (BAND * ROW_TILES) * BAND + number % BAND, tile = {{ "rank" if by_key else "ROW_TILES - 1 - rank" }};
  const index_t last = max(LAST_COLUMN(tile * TILE_ROWS + TILE_ROWS - 1), (index_t)0);
  const Work work = {batch, tile, clamp(FIRST_COLUMN(tile * TILE_ROWS), (index_t)0, last) / TILE_COLUMNS, last / TILE_COLUMNS + 1};
  return work;
}

{% block run %}{% endblock %}
{% endblock %}
