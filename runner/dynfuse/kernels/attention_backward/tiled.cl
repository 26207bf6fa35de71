{% extends "attention_backward/common.cl" %}
{% import "emit/tiles.cl" as tiles with context %}
{% block run %}
{% macro fill(kind, side, first) %}
{% set vectors = kind | upper ~ "_VECTORS" %}
EACH_VECTOR(TILE_{{ side | upper }} * {{ vectors }})
  {{ kind }}_{{ side }}[at / {{ vectors }}][at % {{ vectors }}] = load_{{ kind }}_{{ side }}(ARGUMENTS, head, {{ first }} + at / {{ vectors }}, at % {{ vectors }});
{%- endmacro %}
{# Each result is the sum of its factors times the columns' operand of its kind. #}
{% set results = [("score", "shared_gradients", width, "epilogue")] * has_result + [("value", "shared_weights", value_width, "value_epilogue")] * has_value_gradient %}
{% set products = [("score", "weights")] + [("value", "gradients")] * has_result %}
#define OWN_COLUMNS (TILE_COLUMNS / THREADS_PER_ROW)
#define EACH_ROW UNROLL for (int i = 0; i < OWN_ROWS; i++)
#define EACH_SCORE EACH_ROW UNROLL for (int j = 0; j < OWN_COLUMNS; j++)
#define EACH_SUM(vectors) UNROLL for (int j = 0; j < (vectors) / THREADS_PER_ROW; j++)
// Neighbours' rows are adjacent, and so in different banks.
#define ROW (i * (TILE_ROWS / OWN_ROWS) + thread / THREADS_PER_ROW)
#define OWN (j * THREADS_PER_ROW + part)
// Rounds are counted from 0, so that they unroll and their loads are in flight together.
#define EACH_VECTOR(count) _Pragma("unroll 8") \
  for (uint first = 0, at = thread; first < (count); first += THREADS, at += THREADS) if ((count) % THREADS == 0 || at < (count))

// THREADS_PER_ROW work-items take OWN_ROWS rows: each scores some of a tile's columns, and sums some of the results' elements.
KERNEL(run) {
  local float4 score_rows[TILE_ROWS][SCORE_VECTORS + 1], score_columns[TILE_COLUMNS][SCORE_VECTORS + 1];
  local float4 value_rows[TILE_ROWS][VALUE_VECTORS + 1], value_columns[TILE_COLUMNS][VALUE_VECTORS + 1];
  const uint thread = get_local_id(0) % THREADS, part = thread % THREADS_PER_ROW;
  const Work work = own_work(ARGUMENTS);
  const index_t batch = work.batch, top = work.tile * TILE_ROWS;
{% for kind, factors, _, _ in results %}
  local float {{ factors }}[TILE_ROWS][TILE_COLUMNS + 4] __attribute__((aligned(16)));
  float4 {{ kind }}_acc[OWN_ROWS][{{ kind | upper }}_VECTORS / THREADS_PER_ROW];
  EACH_ROW EACH_SUM({{ kind | upper }}_VECTORS) {{ kind }}_acc[i][j] = 0;
{% endfor %}
  index_t head = batch * SHARERS;
{% for kind, _ in products %}
  {{ fill(kind, "rows", "top") | indent(2) }}
{% endfor %}

  const int tiles = work.end_tile - work.first_tile;
  for (int step = 0; step < SHARERS * tiles; step++) {
    const index_t left = (index_t)(work.first_tile + (SHARERS > 1 ? step % tiles : step)) * TILE_COLUMNS;
    head = batch * SHARERS + (SHARERS > 1 ? step / tiles : 0);
    {{ fill("score", "columns", "left") | indent(4) }}
    {{ fill("value", "columns", "left") | indent(4) }}
    barrier(CLK_LOCAL_MEM_FENCE);

{% for kind, product in products %}
    float {{ product }}[OWN_ROWS][OWN_COLUMNS];
    EACH_SCORE {{ product }}[i][j] = 0;
    _Pragma("unroll 2") for (int vector = 0; vector < {{ used_vectors[kind] }}; vector++)
      EACH_SCORE {
        const float4 a = {{ kind }}_rows[ROW][vector], b = {{ kind }}_columns[OWN][vector];
        {{ product }}[i][j] = fma(a.s3, b.s3, fma(a.s2, b.s2, fma(a.s1, b.s1, fma(a.s0, b.s0, {{ product }}[i][j]))));
      }
{% endfor %}
    EACH_SCORE {
      const index_t row = top + ROW, column = left + OWN, query = {{ "column" if by_key else "row" }};
      const float unmasked = weight(ARGUMENTS, head, row, column, weights[i][j], load_lse(ARGUMENTS, head, query));
      const float own = IS_HIDDEN(row, column) ? 0 : unmasked;
{% if has_value_gradient %}
      shared_weights[ROW][OWN] = own;
{% endif %}
{% if has_result %}
      shared_gradients[ROW][OWN] = SCORE_GRADIENT(own, gradients[i][j] - load_delta(ARGUMENTS, head, query));
{% endif %}
    }
    barrier(CLK_LOCAL_MEM_FENCE);

{% for kind, factors, _, _ in results %}
    _Pragma("unroll 2") for (int column = 0; column < TILE_COLUMNS; column += 4)
      EACH_ROW UNROLL for (int next = 0; next < 4; next++)
        EACH_SUM({{ kind | upper }}_VECTORS)
          {{ kind }}_acc[i][j] = fma((float4){{ factors }}[ROW][column + next], {{ kind }}_columns[column + next][OWN], {{ kind }}_acc[i][j]);
{% endfor %}
    barrier(CLK_LOCAL_MEM_FENCE);
  }

{% for kind, _, width, hook in results %}
  EACH_ROW EACH_SUM({{ kind | upper }}_VECTORS) {
    {{ tiles.store_vector(kind ~ "_acc[i][j]", 4, width, "top + ROW", "OWN * 4", hook) | trim | indent(4) }}
  }
{% endfor %}
}
{% endblock %}
