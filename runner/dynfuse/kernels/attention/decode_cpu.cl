{% extends "emit/base.cl" %}
{% import "emit/cpu.cl" as cpu %}
{% block kernels %}
#define EACH_QUERY UNROLL for (int q = 0; q < TILE_QUERIES; q++)

// The sums of adjacent lanes: those of `a`, and then those of `b`.
INLINE float16 pair_sums(float16 a, float16 b) {
  return (float16)(a.even, b.even) + (float16)(a.odd, b.odd);
}

// Lane i is the sum of the lanes of vectors[i].
INLINE float16 sum_of_each(float16 *vectors) {
  UNROLL for (int count = 8; count > 0; count /= 2)
    UNROLL for (int i = 0; i < count; i++) vectors[i] = pair_sums(vectors[2 * i], vectors[2 * i + 1]);
  return vectors[0];
}

INLINE float highest_of(float16 lanes) {
  const float4 quarter = fmax(fmax(lanes.lo.lo, lanes.lo.hi), fmax(lanes.hi.lo, lanes.hi.hi));
  return fmax(fmax(quarter.s0, quarter.s1), fmax(quarter.s2, quarter.s3));
}

{{ cpu.sum_of() }}

// Of the 16 keys from `first` on.
INLINE float16 masked_scores(TENSORS, index_t batch, index_t query, index_t offset, index_t first, float16 products) {
{% if has_whole_tiles %}
  const float16 scores = masked_score(ARGUMENTS, batch, query, first / 16, products);
{% else %}
  float by_key[16];
  vstore16(products, 0, by_key);
  for (int key = 0; key < 16; key++) by_key[key] = masked_score(ARGUMENTS, batch, query, first + key, by_key[key]);
  const float16 scores = vload16(0, by_key);
{% endif %}
  const int visible = clamp((index_t)(LAST_KEY(query) + 1 - first), (index_t)0, (index_t)16);
  const int passed = clamp((index_t)(FIRST_KEY(query) - first), (index_t)0, (index_t)16);
  const int16 lanes = (int16)({{ range(16) | join(", ") }});
  return lanes >= passed && lanes < visible ? scores : (float16)(-INFINITY);
}

KERNEL(run) {
  const index_t batch = get_group_id(0) / QUERY_TILES, first_query = get_group_id(0) % QUERY_TILES * TILE_QUERIES;
  float16 queries[TILE_QUERIES][HEAD_VECTORS], acc[TILE_QUERIES][VALUE_VECTORS], row_sum[TILE_QUERIES];
  float row_max[TILE_QUERIES];
  for (int q = 0; q < TILE_QUERIES; q++) {
    row_max[q] = -INFINITY, row_sum[q] = 0;
    for (int e = 0; e < HEAD_VECTORS; e++) queries[q][e] = load_query(ARGUMENTS, batch, first_query + q, e);
    for (int e = 0; e < VALUE_VECTORS; e++) acc[q][e] = 0;
  }

  const index_t offset = causal_offset(ARGUMENTS, batch), end = key_limit(ARGUMENTS, batch, first_query + TILE_QUERIES - 1, offset);
  for (index_t first = FIRST_KEY(EARLIEST(first_query)) / 16 * 16; first < end; first += 16) {
    float16 products[TILE_QUERIES][16];
    for (int key = 0; key < 16; key++) {
{% if reads_ahead %}
      read_ahead(ARGUMENTS, batch, min(first + 16, end - 1) / 16, key);
{% endif %}
      float16 sums[TILE_QUERIES];
      EACH_QUERY sums[q] = 0;
      for (int e = 0; e < HEAD_VECTORS; e++) {
        const float16 part = load_key(ARGUMENTS, batch, first / 16, key, e);
        EACH_QUERY sums[q] = fma(queries[q][e], part, sums[q]);
      }
      EACH_QUERY products[q][key] = sums[q];
    }

    // The online softmax: weights are relative to the highest score so far, and a higher one rescales the accumulators.
    float weights[TILE_QUERIES][16], rescale[TILE_QUERIES];
    for (int q = 0; q < TILE_QUERIES; q++) {
      const float16 scores = masked_scores(ARGUMENTS, batch, first_query + q, offset, first, sum_of_each(products[q]));
      const float highest = fmax(row_max[q], highest_of(scores)), origin = highest == -INFINITY ? 0 : highest;
      const float16 powers = power_of_two((scores - origin) * TO_EXPONENT);
      const float factor = power_of_two((float16)((row_max[q] - origin) * TO_EXPONENT)).s0;
      row_max[q] = highest, row_sum[q] = row_sum[q] * factor + powers, rescale[q] = GUARDED(factor);
      vstore16(GUARDED(powers), 0, weights[q]);
    }

    for (int e = 0; e < VALUE_VECTORS; e++) {
      float16 sums[TILE_QUERIES];
      EACH_QUERY sums[q] = 0;
      for (int key = 0; key < 16; key++) {
        const float16 part = load_value(ARGUMENTS, batch, first / 16, key, e);
        EACH_QUERY {{ "if (first + key <= LAST_KEY(first_query + q)) " if isolates_values }}sums[q] = fma((float16)weights[q][key], part, sums[q]);
      }
      EACH_QUERY acc[q][e] = fma(acc[q][e], (float16)rescale[q], sums[q]);
    }
  }

  for (int q = 0; q < TILE_QUERIES; q++) {
    const float total = sum_of(row_sum[q]), inverse = NORMALIZER(total);
{% if stores_log_sum_exp %}
    if (first_query + q < QUERIES) store_log_sum_exp(ARGUMENTS, batch, first_query + q, row_max[q], total);
{% endif %}
    float row[VALUE_VECTORS * 16];
    for (int e = 0; e < VALUE_VECTORS; e++) vstore16(acc[q][e] * inverse, e, row);
    for (int vector = 0; vector < VALUE_DIM / {{ width }}; vector++)
      epilogue(ARGUMENTS, batch, first_query + q, vector, {{ "row[vector]" if width == 1 else "vload%d(vector, row)" % width }});
  }
}
{% endblock %}
