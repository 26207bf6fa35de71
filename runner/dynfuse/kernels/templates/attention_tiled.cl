{% extends "base.cl" %}
{% import "tiles.cl" as tiles with context %}
{% block kernels %}
#define OWN_KEYS (TILE_KEYS / PARTS)
#define OWN_QUADS (VALUE_QUADS / PARTS)
#define EACH_ROW UNROLL for (int i = 0; i < ROWS; i++)

// PARTS work-items share ROWS queries: each scores some of a tile's keys, and sums some of the value's columns.
KERNEL(run) {
  local float4 queries[TILE_QUERIES][QUADS + 1], operand[TILE_KEYS][{{ [QUADS, VALUE_QUADS] | max }} + 1];
  local float weights[TILE_QUERIES][TILE_KEYS + 1], shares[TILE_QUERIES][PARTS];
  const uint thread = get_local_id(0), part = thread % PARTS, row = thread / PARTS * ROWS;
  const index_t batch = get_group_id(0) / QUERY_TILES, top = (QUERY_TILES - 1 - get_group_id(0) % QUERY_TILES) * TILE_QUERIES;

  for (int at = thread; at < TILE_QUERIES * QUADS; at += THREADS)
    queries[at / QUADS][at % QUADS] = fetch_query(ARGUMENTS, batch, top + at / QUADS, at % QUADS);
  float4 sums[ROWS][OWN_QUADS];
  float peak[ROWS], total[ROWS];
  EACH_ROW {
    peak[i] = -INFINITY, total[i] = 0;
    UNROLL for (int j = 0; j < OWN_QUADS; j++) sums[i][j] = 0;
  }

  for (index_t first = 0; first <= LAST_KEY(top + TILE_QUERIES - 1); first += TILE_KEYS) {
    for (int at = thread; at < TILE_KEYS * QUADS; at += THREADS)
      operand[at / QUADS][at % QUADS] = fetch_key(ARGUMENTS, batch, first + at / QUADS, at % QUADS);
    barrier(CLK_LOCAL_MEM_FENCE);

    float scores[ROWS][OWN_KEYS];
    EACH_ROW UNROLL for (int j = 0; j < OWN_KEYS; j++) scores[i][j] = 0;
    for (int quartet = 0; quartet < QUADS; quartet++)
      EACH_ROW UNROLL for (int j = 0; j < OWN_KEYS; j++) {
        const float4 a = queries[row + i][quartet], b = operand[j * PARTS + part][quartet];
        scores[i][j] = fma(a.s3, b.s3, fma(a.s2, b.s2, fma(a.s1, b.s1, fma(a.s0, b.s0, scores[i][j]))));
      }
    EACH_ROW {
      float highest = peak[i];
      UNROLL for (int j = 0; j < OWN_KEYS; j++) {
        const index_t query = top + row + i, key = first + j * PARTS + part;
        const float score = masked_score(ARGUMENTS, batch, query, key, scores[i][j]);
        scores[i][j] = key > LAST_KEY(query) ? -INFINITY : score;
        highest = fmax(highest, scores[i][j]);
      }
      shares[row + i][part] = highest;
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    for (int at = thread; at < TILE_KEYS * VALUE_QUADS; at += THREADS)
      operand[at / VALUE_QUADS][at % VALUE_QUADS] = fetch_value(ARGUMENTS, batch, first + at / VALUE_QUADS, at % VALUE_QUADS);
    // The online softmax: weights are relative to the highest score so far, and a higher one rescales the sums.
    EACH_ROW {
      float highest = peak[i];
      UNROLL for (int other = 0; other < PARTS; other++) highest = fmax(highest, shares[row + i][other]);
      const float origin = highest == -INFINITY ? 0 : highest, rescale = exp2((peak[i] - origin) * TO_EXPONENT);
      peak[i] = highest, total[i] *= rescale;
      UNROLL for (int j = 0; j < OWN_QUADS; j++) sums[i][j] *= rescale;
      UNROLL for (int j = 0; j < OWN_KEYS; j++) weights[row + i][j * PARTS + part] = exp2((scores[i][j] - origin) * TO_EXPONENT);
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    for (int key = 0; key < TILE_KEYS; key++)
      EACH_ROW {
        const float weight = weights[row + i][key];
        total[i] += weight;
        UNROLL for (int j = 0; j < OWN_QUADS; j++) sums[i][j] = fma((float4)weight, operand[key][j * PARTS + part], sums[i][j]);
      }
    barrier(CLK_LOCAL_MEM_FENCE);
  }

  EACH_ROW UNROLL for (int j = 0; j < OWN_QUADS; j++) {
    const float4 result = sums[i][j] * (total[i] == 0 ? MASKED_ROW : 1 / total[i]);
    {{ tiles.store_vector("result", 4, width, "top + row + i", "(j * PARTS + part) * 4") | trim | indent(4) }}
  }
}
{% endblock %}
