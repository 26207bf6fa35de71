{% extends "base.cl" %}
{% import "tiles.cl" as tiles with context %}
{% block kernels %}
#define OWN_KEYS (TILE_KEYS / THREADS_PER_QUERY)
#define OWN_VECTORS (VALUE_VECTORS / THREADS_PER_QUERY)
#define EACH_ROW UNROLL for (int i = 0; i < ROWS; i++)

// THREADS_PER_QUERY work-items take ROWS queries: each scores some of a tile's keys, and sums some of the value's columns.
KERNEL(run) {
  local float4 queries[TILE_QUERIES][HEAD_VECTORS + 1], operand[TILE_KEYS][{{ [HEAD_VECTORS, VALUE_VECTORS] | max }} + 1];
  local float weights[TILE_QUERIES][TILE_KEYS + 1], partial_max[TILE_QUERIES][THREADS_PER_QUERY];
  const uint thread = get_local_id(0), part = thread % THREADS_PER_QUERY, row = thread / THREADS_PER_QUERY * ROWS;
  const index_t batch = get_group_id(0) / QUERY_TILES, top = (QUERY_TILES - 1 - get_group_id(0) % QUERY_TILES) * TILE_QUERIES;

  for (int at = thread; at < TILE_QUERIES * HEAD_VECTORS; at += THREADS)
    queries[at / HEAD_VECTORS][at % HEAD_VECTORS] = load_query(ARGUMENTS, batch, top + at / HEAD_VECTORS, at % HEAD_VECTORS);
  float4 acc[ROWS][OWN_VECTORS];
  float row_max[ROWS], row_sum[ROWS];
  EACH_ROW {
    row_max[i] = -INFINITY, row_sum[i] = 0;
    UNROLL for (int j = 0; j < OWN_VECTORS; j++) acc[i][j] = 0;
  }

  for (index_t first = 0; first <= LAST_KEY(top + TILE_QUERIES - 1); first += TILE_KEYS) {
    for (int at = thread; at < TILE_KEYS * HEAD_VECTORS; at += THREADS)
      operand[at / HEAD_VECTORS][at % HEAD_VECTORS] = load_key(ARGUMENTS, batch, first + at / HEAD_VECTORS, at % HEAD_VECTORS);
    barrier(CLK_LOCAL_MEM_FENCE);

    float scores[ROWS][OWN_KEYS];
    EACH_ROW UNROLL for (int j = 0; j < OWN_KEYS; j++) scores[i][j] = 0;
    for (int vector = 0; vector < HEAD_VECTORS; vector++)
      EACH_ROW UNROLL for (int j = 0; j < OWN_KEYS; j++) {
        const float4 a = queries[row + i][vector], b = operand[j * THREADS_PER_QUERY + part][vector];
        scores[i][j] = fma(a.s3, b.s3, fma(a.s2, b.s2, fma(a.s1, b.s1, fma(a.s0, b.s0, scores[i][j]))));
      }
    EACH_ROW {
      float highest = row_max[i];
      UNROLL for (int j = 0; j < OWN_KEYS; j++) {
        const index_t query = top + row + i, key = first + j * THREADS_PER_QUERY + part;
        const float score = masked_score(ARGUMENTS, batch, query, key, scores[i][j]);
        scores[i][j] = key > LAST_KEY(query) ? -INFINITY : score;
        highest = fmax(highest, scores[i][j]);
      }
      partial_max[row + i][part] = highest;
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    for (int at = thread; at < TILE_KEYS * VALUE_VECTORS; at += THREADS)
      operand[at / VALUE_VECTORS][at % VALUE_VECTORS] = load_value(ARGUMENTS, batch, first + at / VALUE_VECTORS, at % VALUE_VECTORS);
    // The online softmax: weights are relative to the highest score so far, and a higher one rescales the accumulators.
    EACH_ROW {
      float highest = row_max[i];
      UNROLL for (int other = 0; other < THREADS_PER_QUERY; other++) highest = fmax(highest, partial_max[row + i][other]);
      const float origin = highest == -INFINITY ? 0 : highest, rescale = exp2((row_max[i] - origin) * TO_EXPONENT);
      row_max[i] = highest, row_sum[i] *= rescale;
      UNROLL for (int j = 0; j < OWN_VECTORS; j++) acc[i][j] *= rescale;
      UNROLL for (int j = 0; j < OWN_KEYS; j++) weights[row + i][j * THREADS_PER_QUERY + part] = exp2((scores[i][j] - origin) * TO_EXPONENT);
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    for (int key = 0; key < TILE_KEYS; key++)
      EACH_ROW {
        const float weight = weights[row + i][key];
        row_sum[i] += weight;
        UNROLL for (int j = 0; j < OWN_VECTORS; j++) acc[i][j] = fma((float4)weight, operand[key][j * THREADS_PER_QUERY + part], acc[i][j]);
      }
    barrier(CLK_LOCAL_MEM_FENCE);
  }

  EACH_ROW UNROLL for (int j = 0; j < OWN_VECTORS; j++) {
    const float4 result = acc[i][j] * (row_sum[i] == 0 ? MASKED_ROW : 1 / row_sum[i]);
    {{ tiles.store_vector("result", 4, width, "top + row + i", "(j * THREADS_PER_QUERY + part) * 4") | trim | indent(4) }}
  }
}
{% endblock %}
