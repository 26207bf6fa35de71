{% extends "attention_backward/common.cl" %}
{% block run %}
{# Each result is the sum of its factors times the columns' operand of its kind. #}
{% set results = [("score", "gradients", width, "epilogue")] * has_result + [("value", "weights", value_width, "value_epilogue")] * has_value_gradient %}
{% set products = [("score", "weights")] + [("value", "gradients")] * has_result %}
#define TILE_VECTORS (TILE_ROWS / 16)
#define PADDED(size) (((size) + 15) / 16 * 16)
#define EACH_SUM UNROLL for (int j = 0; j < SUMS; j++)
#define EACH_VECTOR for (int v = 0; v < own_vectors; v++)
#define LANES (int16)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15)

KERNEL(run) {
  const Work work = own_work(ARGUMENTS);
  const index_t batch = work.batch, first_vector = work.tile * TILE_VECTORS;
  const int own_vectors = min((index_t)(ROWS + 15) / 16 - first_vector, (index_t)TILE_VECTORS);
  float score_columns[TILE_COLUMNS][PADDED(SCORE_DIM)] __attribute__((aligned(64)));
  float value_columns[TILE_COLUMNS][PADDED(VALUE_DIM)] __attribute__((aligned(64)));
{% for kind, product in products %}
  float16 {{ product }}[TILE_COLUMNS], {{ kind }}_rows[TILE_VECTORS][{{ kind | upper }}_DIM];
  EACH_VECTOR for (int e = 0; e < {{ kind | upper }}_DIM; e++) {{ kind }}_rows[v][e] = load_{{ kind }}_rows(ARGUMENTS, batch * SHARERS, first_vector + v, e);
{% endfor %}
{% for kind, _, _, _ in results %}
  float16 {{ kind }}_acc[TILE_VECTORS][PADDED({{ kind | upper }}_DIM)];
  EACH_VECTOR for (int e = 0; e < PADDED({{ kind | upper }}_DIM); e++) {{ kind }}_acc[v][e] = 0;
{% endfor %}
{% if by_key %}
  float lse[TILE_COLUMNS], delta[TILE_COLUMNS];
{% else %}
  float16 lse[TILE_VECTORS], delta[TILE_VECTORS];
  EACH_VECTOR lse[v] = load_lse(ARGUMENTS, batch, first_vector + v), delta[v] = load_delta(ARGUMENTS, batch, first_vector + v);
{% endif %}
{% set query = "column" if by_key else "v" %}

  for (index_t head = batch * SHARERS; head < (batch + 1) * SHARERS; head++)
    for (index_t left = (index_t)work.first_tile * TILE_COLUMNS; left < (index_t)work.end_tile * TILE_COLUMNS; left += TILE_COLUMNS) {
      for (int column = 0; column < TILE_COLUMNS; column++) {
{% for kind in ("score", "value") %}
        for (int e = 0; e < PADDED({{ kind | upper }}_DIM) / 16; e++) vstore16(load_{{ kind }}_columns(ARGUMENTS, head, left + column, e), e, {{ kind }}_columns[column]);
{% endfor %}
{% if by_key %}
        lse[column] = load_lse(ARGUMENTS, head, left + column), delta[column] = load_delta(ARGUMENTS, head, left + column);
{% endif %}
      }
      EACH_VECTOR {
        // Of the tile's columns, some of the vector's rows see those from `begin` to `end`.
        const index_t top = (first_vector + v) * 16;
        const int begin = clamp(FIRST_COLUMN(top) - left, (index_t)0, (index_t)TILE_COLUMNS) / SUMS * SUMS;
        const int end = clamp(LAST_COLUMN(top + 15) + 1 - left, (index_t)0, (index_t)TILE_COLUMNS);
        if (begin >= end) continue;
{% for kind, product in products %}
        for (int column = begin; column < end; column += SUMS) {
          float16 sums[SUMS];
          EACH_SUM sums[j] = 0;
          for (int e = 0; e < {{ kind | upper }}_DIM; e++)
            EACH_SUM sums[j] = fma({{ kind }}_rows[v][e], (float16){{ kind }}_columns[column + j][e], sums[j]);
          EACH_SUM {{ product }}[column + j] = sums[j];
        }
{% endfor %}
        for (int column = begin; column < end; column++) {
          weights[column] = weight(ARGUMENTS, head, first_vector + v, left + column, weights[column], lse[{{ query }}]);
{% if is_causal %}
          const int diagonal = clamp(left + column {{ "+" if by_key else "-" }} (CAUSAL_OFFSET) - top, (index_t)-1, (index_t)16);
          weights[column] = LANES {{ ">" if by_key else "<" }} diagonal ? (float16)0 : weights[column];
{% endif %}
{% if has_result %}
          gradients[column] = SCORE_GRADIENT(weights[column], gradients[column] - delta[{{ query }}]);
{% endif %}
        }
{% for kind, factors, _, _ in results %}
        for (int e = 0; e < {{ kind | upper }}_DIM; e += SUMS) {
          float16 sums[SUMS];
          EACH_SUM sums[j] = {{ kind }}_acc[v][e + j];
          for (int column = begin; column < end; column++)
            EACH_SUM sums[j] = fma({{ factors }}[column], (float16){{ kind }}_columns[column][e + j], sums[j]);
          EACH_SUM {{ kind }}_acc[v][e + j] = sums[j];
        }
{% endfor %}
      }
    }

{% for kind, _, width, hook in results %}
  {% set size = kind | upper ~ "_DIM" %}
  EACH_VECTOR {
    float by_lane[{{ size }}][16], row[{{ size }}];
    for (int e = 0; e < {{ size }}; e++) vstore16({{ kind }}_acc[v][e], 0, by_lane[e]);
    for (int lane = 0; lane < 16 && (first_vector + v) * 16 + lane < ROWS; lane++) {
      for (int e = 0; e < {{ size }}; e++) row[e] = by_lane[e][lane];
      for (int vector = 0; vector < {{ size }} / {{ width }}; vector++)
        {{ hook }}(ARGUMENTS, batch, (first_vector + v) * 16 + lane, vector, {{ "row[vector]" if width == 1 else "vload%d(vector, row)" % width }});
    }
  }
{% endfor %}
}
{% endblock %}
