{% extends "attention/common.cl" %}
{% import "emit/ptx.cl" as ptx with context %}

{% block instructions %}
{{ ptx.shuffle() }}
{{ ptx.work_item() }}
{{ ptx.load_in_passing() if target.has_ptx }}
{{ ptx.mma(type) }}
{% endblock %}

{% block run %}
#define EACH(i, count) UNROLL for (int i = 0; i < (count); i++)
#define word(chunk, i) ((i) == 0 ? (chunk).s0 : (i) == 1 ? (chunk).s1 : (i) == 2 ? (chunk).s2 : (chunk).s3)
// The first elements of two pairs, and their second ones.
#define lows(a, b) as_uint((ushort2)(as_ushort2(a).x, as_ushort2(b).x))
#define highs(a, b) as_uint((ushort2)(as_ushort2(a).y, as_ushort2(b).y))
#define STEP (WARPS * SPLIT_KV)
#define LAST_TILE ((int)((KEYS - 1) / TILE_KEYS))

// A quad of lanes has the scores of one query. A sum may take a head's elements in any order, so a lane loads whole chunks.
KERNEL(run) {
  local float4 sums[WARPS][TILE_QUERIES][VALUE_PARTS * 16 + 1];
  local float2 statistics[WARPS][TILE_QUERIES];
{% if target.emulated %}
  DECLARE_EXCHANGE;
{% endif %}
  RESIDENT({{ resident_groups }});
  const uint thread = get_local_id(0), warp = thread / 32, lane = thread % 32, quad_id = lane / 4, in_quad = lane % 4;
  const Work work = own_work(ARGUMENTS);
  const index_t head = work.head, offset = work.offset;
  const int end = key_limit(ARGUMENTS, head, TILE_QUERIES - 1, offset), first_kv_tile = work.first_kv_tile + warp * SPLIT_KV;
  int pages[PAGES];
  find_pages(ARGUMENTS, head, min(first_kv_tile, LAST_TILE), quad_id, in_quad, pages);

  uint4 query[KEY_PARTS];
  EACH(part, KEY_PARTS) query[part] = load_query(ARGUMENTS, head, quad_id, part * 4 + in_quad).s0213;
  // The result is transposed: a lane has a chunk of it for each of the queries 2 * in_quad and 2 * in_quad + 1.
  float acc[VALUE_PARTS][4][4], row_max = -INFINITY, row_sum = 0;
  EACH(part, VALUE_PARTS) EACH(pair, 4) EACH(e, 4) acc[part][pair][e] = 0;

  // A warp with no keys runs once too, so that no branch on the offset delays its first lookup.
  int next = first_kv_tile;
  _Pragma("unroll 1") do {
    const int kv_tile = min(next, LAST_TILE), own_end = next == kv_tile ? end : 0;
    next += STEP;
    uint4 keys[TILE_KEYS / 8][KEY_PARTS], values[TILE_KEYS / 4][VALUE_PARTS];
    load_tile(ARGUMENTS, head, kv_tile, quad_id, in_quad, own_end, pages, keys, values);
    find_pages(ARGUMENTS, head, min(next, LAST_TILE), quad_id, in_quad, pages);

    float scores[TILE_KEYS / 4], highest = row_max;
    EACH(block, TILE_KEYS / 8) {
      // The upper 8 rows of A hold the first half of each chunk of the queries, and the lower 8 rows the second.
      float upper[4] = {0}, lower[4] = {0};
      EACH(part, KEY_PARTS) mma(upper, query[part], keys[block][part].lo), mma(lower, query[part], keys[block][part].hi);
      EACH(e, 2) {
        const int key = kv_tile * TILE_KEYS + block * 8 + in_quad * 2 + e;
        const float score = masked_score(ARGUMENTS, head, quad_id, key, upper[e] + lower[2 + e]);
        scores[2 * block + e] = (key >= own_end) | IS_HIDDEN(key, quad_id) ? -INFINITY : score;
        highest = fmax(highest, scores[2 * block + e]);
      }
    }

    // The online softmax: weights are relative to the highest score so far, and a higher one rescales the accumulators.
    highest = fmax(highest, shuffle_xor(highest, 1));
    highest = fmax(highest, shuffle_xor(highest, 2));
    const float origin = highest == -INFINITY ? 0 : highest, rescale = power_of_two((row_max - origin) * TO_EXPONENT);
    row_max = highest, row_sum *= rescale;
    EACH(e, TILE_KEYS / 4) {
      const float weight = power_of_two((scores[e] - origin) * TO_EXPONENT);
      row_sum += weight, scores[e] = GUARDED(weight);
    }
    EACH(e, 2) {
      const float factor = shuffle_xor(GUARDED(rescale), lane ^ (2 * in_quad + e) * 4);
      EACH(part, VALUE_PARTS) EACH(pair, 4) acc[part][pair][e] *= factor, acc[part][pair][2 + e] *= factor;
    }

    EACH(slice, TILE_KEYS / 16) {
      const float *own = scores + 4 * slice;
      const uint2 weights = as_uint2({{ narrow }}((float4)(own[0], own[1], own[2], own[3])));
      EACH(part, VALUE_PARTS) EACH(pair, 4) {
        uint of_key[4];
        EACH(key, 4) of_key[key] = word(values[4 * slice + key][part], pair);
        const uint4 transposed = (uint4)(lows(of_key[0], of_key[1]), highs(of_key[0], of_key[1]), lows(of_key[2], of_key[3]), highs(of_key[2], of_key[3]));
        mma(acc[part][pair], transposed, weights);
      }
    }
  {# Emulated instructions have barriers, so all the warps run as long as the first. #}
  } while (next{{ " - (int)warp * SPLIT_KV" if target.emulated }} < work.end_kv_tile);

  row_sum += shuffle_xor(row_sum, 1);
  row_sum += shuffle_xor(row_sum, 2);
  if (in_quad == 0 && quad_id < TILE_QUERIES) statistics[warp][quad_id] = (float2)(row_max, row_sum);
  EACH(e, 2) if (2 * in_quad + e < TILE_QUERIES) EACH(part, VALUE_PARTS) EACH(i, 2) {
    const float *first = acc[part][2 * i] + e, *second = acc[part][2 * i + 1] + e;
    sums[warp][2 * in_quad + e][part * 16 + quad_id * 2 + i] = (float4)(first[0], first[2], second[0], second[2]);
  }
  barrier(CLK_LOCAL_MEM_FENCE);

  // The warps' results are merged in a fixed order.
  for (uint result = thread; result < QUERIES * VALUE_DIM; result += THREADS) {
    const uint row = result / VALUE_DIM, column = result % VALUE_DIM;
    float highest = -INFINITY, whole = 0, total = 0;
    EACH(other, WARPS) highest = fmax(highest, statistics[other][row].x);
    EACH(other, WARPS) {
      const float factor = power_of_two((statistics[other][row].x - (highest == -INFINITY ? 0 : highest)) * TO_EXPONENT);
      whole = fma(statistics[other][row].y, factor, whole);
      total = fma(((local float *)sums[other][row])[column], GUARDED(factor), total);
    }
    const index_t batch = work.split * HEADS + head;
    epilogue(ARGUMENTS, batch, row, column, total * finish_row(ARGUMENTS, batch, row, column == 0, highest, whole));
  }
}
{% endblock %}
