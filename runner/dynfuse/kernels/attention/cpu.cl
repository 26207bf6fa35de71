{% extends "emit/base.cl" %}
{% block kernels %}
{# With run-time sizes a tile may be mostly empty, so its loops end with the real queries and keys. #}
{% set own_vectors, own_keys = "own_vectors" if queries_vary else "TILE_VECTORS", "own_keys" if keys_vary else "TILE_KEYS" %}
#define FOUR(j) UNROLL for (int j = 0; j < 4; j++)

KERNEL(run) {
  const index_t batch = get_group_id(0) / QUERY_TILES, first_vector = get_group_id(0) % QUERY_TILES * TILE_VECTORS;
  float16 queries[TILE_VECTORS][HEAD_DIM], acc[TILE_VECTORS][PADDED_VALUE_DIM], row_max[TILE_VECTORS], row_sum[TILE_VECTORS];
  float keys[TILE_KEYS][PADDED_HEAD_DIM] __attribute__((aligned(64))), values[TILE_KEYS][PADDED_VALUE_DIM] __attribute__((aligned(64)));
  float16 scores[TILE_KEYS];
{% if queries_vary %}
  const int own_vectors = min((QUERIES + 15) / 16 - first_vector, (index_t)TILE_VECTORS);
{% endif %}
  for (int v = 0; v < {{ own_vectors }}; v++) {
    row_max[v] = -INFINITY, row_sum[v] = 0;
    for (int e = 0; e < HEAD_DIM; e++) queries[v][e] = load_query(ARGUMENTS, batch, first_vector + v, e);
    for (int e = 0; e < PADDED_VALUE_DIM; e++) acc[v][e] = 0;
  }

  const index_t offset = causal_offset(ARGUMENTS, batch), end = key_limit(ARGUMENTS, batch, (first_vector + TILE_VECTORS) * 16 - 1, offset);
  for (index_t first = FIRST_KEY(EARLIEST(first_vector * 16)) / TILE_KEYS * TILE_KEYS; first < end; first += TILE_KEYS) {
{% if keys_vary %}
    const int own_keys = min((end - first + 3) / 4 * 4, (index_t)TILE_KEYS);
{% endif %}
    for (int key = 0; key < {{ own_keys }}; key++) {
      for (int e = 0; e < PADDED_HEAD_DIM / 16; e++) vstore16(load_key(ARGUMENTS, batch, first / TILE_KEYS, key, e), e, keys[key]);
      for (int e = 0; e < PADDED_VALUE_DIM / 16; e++) vstore16(load_value(ARGUMENTS, batch, first / TILE_KEYS, key, e), e, values[key]);
    }
    for (int v = 0; v < {{ own_vectors }}; v++) {
      int visible[16];
      for (int lane = 0; lane < 16; lane++)
        visible[lane] = clamp((index_t)(LAST_KEY((first_vector + v) * 16 + lane) + 1 - first), (index_t)0, (index_t)TILE_KEYS);
{% if has_window %}
      int passed[16];
      for (int lane = 0; lane < 16; lane++)
        passed[lane] = clamp((index_t)(FIRST_KEY((first_vector + v) * 16 + lane) - first), (index_t)0, (index_t)TILE_KEYS);
{% endif %}
      float16 highest = row_max[v];
      for (int key = 0; key < {{ own_keys }}; key += 4) {
        float16 products[4];
        FOUR(j) products[j] = 0;
        for (int e = 0; e < HEAD_DIM; e++)
          FOUR(j) products[j] = fma(queries[v][e], (float16)keys[key + j][e], products[j]);
        FOUR(j) {
          const float16 score = masked_score(ARGUMENTS, batch, first_vector + v, first + key + j, products[j]);
          scores[key + j] = key + j < vload16(0, visible){{ " && key + j >= vload16(0, passed)" if has_window }} ? score : (float16)(-INFINITY);
          highest = scores[key + j] > highest ? scores[key + j] : highest;
        }
      }

      // The online softmax: weights are relative to the highest score so far, and a higher one rescales the accumulators.
      const float16 origin = highest == -INFINITY ? (float16)0 : highest;
      const float16 rescale = power_of_two((row_max[v] - origin) * TO_EXPONENT);
      row_max[v] = highest, row_sum[v] *= rescale;
      for (int key = 0; key < {{ own_keys }}; key++) {
        scores[key] = power_of_two((scores[key] - origin) * TO_EXPONENT);
        row_sum[v] += scores[key];
        scores[key] = GUARDED(scores[key]);
      }
      for (int e = 0; e < PADDED_VALUE_DIM; e += 4) {
        float16 running[4];
        FOUR(j) running[j] = acc[v][e + j] * GUARDED(rescale);
{% if isolates_values %}
        // A weight of 0 would spread a NaN or an infinity to earlier queries.
        if (first + TILE_KEYS - 1 > LAST_KEY(EARLIEST((first_vector + v) * 16))) {
          for (int key = 0; key < {{ own_keys }}; key++)
            FOUR(j) running[j] = key < vload16(0, visible) ? fma(scores[key], (float16)values[key][e + j], running[j]) : running[j];
        } else
{% endif %}
        for (int key = 0; key < {{ own_keys }}; key++)
          FOUR(j) running[j] = fma(scores[key], (float16)values[key][e + j], running[j]);
        FOUR(j) acc[v][e + j] = running[j];
      }
    }
  }

  for (int v = 0; v < {{ own_vectors }}; v++) {
    const float16 inverse = NORMALIZER(row_sum[v]);
    float by_lane[VALUE_DIM][16], row[VALUE_DIM];
    for (int e = 0; e < VALUE_DIM; e++) vstore16(acc[v][e] * inverse, 0, by_lane[e]);
{% if stores_log_sum_exp %}
    float maxima[16], sums[16];
    vstore16(row_max[v], 0, maxima), vstore16(row_sum[v], 0, sums);
{% endif %}
    for (int lane = 0; lane < 16 && (first_vector + v) * 16 + lane < QUERIES; lane++) {
      for (int e = 0; e < VALUE_DIM; e++) row[e] = by_lane[e][lane];
{% if stores_log_sum_exp %}
      store_log_sum_exp(ARGUMENTS, batch, (first_vector + v) * 16 + lane, maxima[lane], sums[lane]);
{% endif %}
      for (int vector = 0; vector < VALUE_DIM / {{ width }}; vector++)
        epilogue(ARGUMENTS, batch, (first_vector + v) * 16 + lane, vector, {{ "row[vector]" if width == 1 else "vload%d(vector, row)" % width }});
    }
  }
}
{% endblock %}
