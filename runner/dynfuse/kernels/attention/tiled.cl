{% extends "attention/common.cl" %}
{% import "emit/tiles.cl" as tiles with context %}
{% block run %}
#define OWN_KEYS (TILE_KEYS / THREADS_PER_QUERY)
#define OWN_VECTORS (VALUE_VECTORS / THREADS_PER_QUERY)
#define EACH_ROW UNROLL for (int i = 0; i < ROWS; i++)
// Neighbours' rows are adjacent, and so in different banks.
#define ROW (i * (TILE_QUERIES / ROWS) + thread / THREADS_PER_QUERY)
// Rounds are counted from 0, so that they unroll and their loads are in flight together.
#define EACH_VECTOR(count) _Pragma("unroll 8") \
  for (uint first = 0, at = thread; first < (count); first += THREADS, at += THREADS) if ((count) % THREADS == 0 || at < (count))

// THREADS_PER_QUERY work-items take ROWS queries: each scores some of a tile's keys, and sums some of the value's columns.
KERNEL(run) {
  local float4 queries[TILE_QUERIES][HEAD_VECTORS + 1], operand[TILE_KEYS][{{ [HEAD_VECTORS, VALUE_VECTORS] | max }} + 1];
  local float weights[TILE_QUERIES][TILE_KEYS + 4] __attribute__((aligned(16))), by_part[TILE_QUERIES][THREADS_PER_QUERY];
  const uint thread = get_local_id(0) % THREADS, part = thread % THREADS_PER_QUERY;
  const Work work = own_work(ARGUMENTS);
  const index_t head = work.head, offset = work.offset, top = work.tile * TILE_QUERIES;

  EACH_VECTOR(TILE_QUERIES * HEAD_VECTORS)
    queries[at / HEAD_VECTORS][at % HEAD_VECTORS] = load_query(ARGUMENTS, head, top + at / HEAD_VECTORS, at % HEAD_VECTORS);
  float4 acc[ROWS][OWN_VECTORS];
  float row_max[ROWS], row_sum[ROWS];
  EACH_ROW {
    row_max[i] = -INFINITY, row_sum[i] = 0;
    UNROLL for (int j = 0; j < OWN_VECTORS; j++) acc[i][j] = 0;
  }

  for (int kv_tile = work.first_kv_tile; kv_tile < work.end_kv_tile; kv_tile++) {
    const index_t first_key = (index_t)kv_tile * TILE_KEYS;
    EACH_VECTOR(TILE_KEYS * HEAD_VECTORS)
      operand[at / HEAD_VECTORS][at % HEAD_VECTORS] = load_key(ARGUMENTS, head, kv_tile, at / HEAD_VECTORS, at % HEAD_VECTORS);
    barrier(CLK_LOCAL_MEM_FENCE);

    float scores[ROWS][OWN_KEYS];
    EACH_ROW UNROLL for (int j = 0; j < OWN_KEYS; j++) scores[i][j] = 0;
    _Pragma("unroll 2") for (int vector = 0; vector < HEAD_VECTORS; vector++)
      EACH_ROW UNROLL for (int j = 0; j < OWN_KEYS; j++) {
        const float4 a = queries[ROW][vector], b = operand[j * THREADS_PER_QUERY + part][vector];
        scores[i][j] = fma(a.s3, b.s3, fma(a.s2, b.s2, fma(a.s1, b.s1, fma(a.s0, b.s0, scores[i][j]))));
      }
    EACH_ROW {
      float highest = row_max[i];
      UNROLL for (int j = 0; j < OWN_KEYS; j++) {
        const index_t query = top + ROW, key = first_key + j * THREADS_PER_QUERY + part;
        const float score = masked_score(ARGUMENTS, head, query, key, scores[i][j]);
        scores[i][j] = IS_HIDDEN(key, query) ? -INFINITY : score;
        highest = fmax(highest, scores[i][j]);
      }
      by_part[ROW][part] = highest;
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    EACH_VECTOR(TILE_KEYS * VALUE_VECTORS)
      operand[at / VALUE_VECTORS][at % VALUE_VECTORS] = load_value(ARGUMENTS, head, kv_tile, at / VALUE_VECTORS, at % VALUE_VECTORS);
    // The online softmax: weights are relative to the highest score so far, and a higher one rescales the accumulators.
    EACH_ROW {
      float highest = row_max[i];
      UNROLL for (int other = 0; other < THREADS_PER_QUERY; other++) highest = fmax(highest, by_part[ROW][other]);
      const float origin = highest == -INFINITY ? 0 : highest, rescale = power_of_two((row_max[i] - origin) * TO_EXPONENT);
      row_max[i] = highest, row_sum[i] *= rescale;
      UNROLL for (int j = 0; j < OWN_VECTORS; j++) acc[i][j] *= GUARDED(rescale);
      UNROLL for (int j = 0; j < OWN_KEYS; j++) {
        const float weight = power_of_two((scores[i][j] - origin) * TO_EXPONENT);
        row_sum[i] += weight;
        weights[ROW][j * THREADS_PER_QUERY + part] = GUARDED(weight);
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);

{% if isolates_values %}
    // A weight of 0 would spread a NaN or an infinity to earlier queries.
    if (first_key + TILE_KEYS - 1 > LAST_KEY(EARLIEST(top))) {
      for (int key = 0; key < TILE_KEYS; key++)
        EACH_ROW if (first_key + key <= LAST_KEY(top + ROW))
          UNROLL for (int j = 0; j < OWN_VECTORS; j++)
            acc[i][j] = fma((float4)weights[ROW][key], operand[key][j * THREADS_PER_QUERY + part], acc[i][j]);
    } else
{% endif %}
    _Pragma("unroll 2") for (int key = 0; key < TILE_KEYS; key += 4)
      EACH_ROW UNROLL for (int next = 0; next < 4; next++)
        UNROLL for (int j = 0; j < OWN_VECTORS; j++)
          acc[i][j] = fma((float4)weights[ROW][key + next], operand[key + next][j * THREADS_PER_QUERY + part], acc[i][j]);
    barrier(CLK_LOCAL_MEM_FENCE);
  }

  EACH_ROW by_part[ROW][part] = row_sum[i];
  barrier(CLK_LOCAL_MEM_FENCE);
  const index_t batch = work.split * HEADS + head;
  EACH_ROW {
    float whole = 0;
    UNROLL for (int other = 0; other < THREADS_PER_QUERY; other++) whole += by_part[ROW][other];
    const float factor = finish_row(ARGUMENTS, batch, top + ROW, part == 0, row_max[i], whole);
    UNROLL for (int j = 0; j < OWN_VECTORS; j++) {
      const float4 result = acc[i][j] * factor;
      {{ tiles.store_vector("result", 4, width, "top + ROW", "(j * THREADS_PER_QUERY + part) * 4") | trim | indent(6) }}
    }
  }
}
{% endblock %}
