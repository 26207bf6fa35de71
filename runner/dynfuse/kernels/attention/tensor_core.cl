{% extends "attention/common.cl" %}
{% import "emit/ptx.cl" as ptx with context %}
{% import "emit/tiles.cl" as tiles with context %}

{% block instructions %}
{{ ptx.shuffle() }}
{{ ptx.any_in_warp() }}
{{ ptx.work_item() }}
{{ ptx.copies(false, [query, key, value]) }}
{% if is_hopper %}
{{ ptx.wgmma_ordering() }}
{{ ptx.wgmma("start_scores", type, query, key, overwrites=true) }}
{{ ptx.wgmma("add_scores", type, query, key) }}
{{ ptx.wgmma("add_values", type, none, value) }}
{% else %}
{{ ptx.load_matrices(false) }}
{{ ptx.load_matrices(true) }}
{{ ptx.mma(type) }}
{% endif %}
{% endblock %}

{% block run %}
{% macro start_scores() %}
    WGMMA_FENCE;
    UNROLL for (int i = 0; i < MMAS_M; i++) {
      const uint first_query = i * WARPS * 16 + warp / 4 * 64;
      start_scores(scores[i], query_descriptor(shared, 0, first_query, 0), key_descriptor(shared, KEY_BUFFER(kv_tile), 0, 0));
      UNROLL for (int slice = 1; slice < {{ key.chunks // 2 }}; slice++)
        add_scores(scores[i], query_descriptor(shared, 0, first_query, slice), key_descriptor(shared, KEY_BUFFER(kv_tile), 0, slice));
    }
    WGMMA_COMMIT;
{% endmacro %}
{% macro start_values(kv_tile) %}
    WGMMA_FENCE;
    UNROLL for (int slice = 0; slice < TILE_KEYS / 16; slice++)
      UNROLL for (int i = 0; i < MMAS_M; i++)
        add_values(acc[i], weights[i][slice], value_descriptor(shared, VALUE_BUFFER({{ kv_tile }}), 0, slice));
    WGMMA_COMMIT;
{% endmacro %}
{% macro finish_values() %}
    WGMMA_WAIT(0);
    UNROLL for (int i = 0; i < MMAS_M; i++) PIN(acc[i], ACCUMULATORS);
{% endmacro %}
{# A weight of 0 would spread a NaN or an infinity to earlier queries. So these become zeros, and are added at the end. #}
{% macro await_values(kv_tile) %}
    AWAIT_COPIES(0);
{% if isolates_values %}
    if (IS_LATE_TILE({{ kv_tile }})) {
      local uint4 *values = shared + VALUE_BUFFER({{ kv_tile }}) / 16;
      UNROLL for (uint first = 0, at = thread; first < VALUE_BYTES / 16; first += THREADS, at += THREADS) {
        if (VALUE_BYTES / 16 % THREADS != 0 && at >= VALUE_BYTES / 16) break;
        const uint4 flags = NOT_FINITE(values[at]);
        if ((flags.s0 | flags.s1 | flags.s2 | flags.s3) && ({{ kv_tile }}) * TILE_KEYS + (int)(at / 8 % TILE_KEYS) > COMMON_KEY) {
          values[at] &= ~((flags >> 15) * 0xffff);
          atomic_or(&has_removed_values, 1);
        }
      }
      AWAIT_COPIES(0);
    }
{% endif %}
{% endmacro %}
{% macro softmax() %}
{% if not is_plain and mask_width == 2 %}
    EACH_ROW EACH_IN_ROW(e, SCORES) if (e % 2 == 0) {
      const float2 pair = masked_score(ARGUMENTS, head, QUERY, KEY(e) >> 1, (float2)(scores[i][e], scores[i][e + 1]));
      scores[i][e] = pair.x, scores[i][e + 1] = pair.y;
    }
{% elif not is_plain %}
  {% if has_inner_tiles %}
    if ((kv_tile + 1) * TILE_KEYS <= KEYS) {
      EACH_ROW EACH_IN_ROW(e, SCORES) scores[i][e] = inner_score(ARGUMENTS, head, QUERY, KEY(e), scores[i][e]);
    } else
  {% endif %}
    EACH_ROW EACH_IN_ROW(e, SCORES) scores[i][e] = masked_score(ARGUMENTS, head, QUERY, KEY(e), scores[i][e]);
{% endif %}
{% if has_edges %}
    if (IS_LATE_TILE(kv_tile){{ " || kv_tile * TILE_KEYS < FIRST_KEY(LATEST(tile * TILE_QUERIES + TILE_QUERIES - 1))" if has_window }})
      EACH_ROW EACH_IN_ROW(e, SCORES) scores[i][e] = IS_HIDDEN(KEY(e), QUERY) ? -INFINITY : scores[i][e];
{% endif %}
    // The online softmax: weights are relative to a high score, and one that is much higher rescales the accumulators.
    float highest[MMAS_M][2], rescale[MMAS_M][2];
    bool is_rescaled = false;
    EACH_ROW {
      highest[i][lower] = row_max[i][lower];
      EACH_IN_ROW(e, SCORES) highest[i][lower] = fmax(highest[i][lower], scores[i][e]);
      is_rescaled |= IS_REAL_ROW & RESCALES(highest[i][lower]);
    }
    // That is rare, so a row's four lanes compare their scores only then.
    is_rescaled = any_in_warp(is_rescaled);
    if (is_rescaled) EACH_ROW {
      float new_max = fmax(highest[i][lower], shuffle_xor(highest[i][lower], 1));
      new_max = fmax(new_max, shuffle_xor(new_max, 2));
      new_max = RESCALES(new_max) ? new_max : row_max[i][lower];  // No query's bits depend on its neighbours.
      const float origin = new_max == -INFINITY ? 0 : new_max;
      rescale[i][lower] = power_of_two((row_max[i][lower] - origin) * TO_EXPONENT);
      row_max[i][lower] = new_max, row_sum[i][lower] *= rescale[i][lower];
      shift[i][lower] = IS_FAR(origin) ? 0 : origin * -TO_EXPONENT;
      EACH_IN_ROW(e, SCORES) scores[i][e] -= IS_FAR(origin) ? origin : 0;
    }
    EACH_ROW {
      float added[2] = {0, 0};
      EACH_IN_ROW(e, SCORES) {
        scores[i][e] = power_of_two(fma(scores[i][e], TO_EXPONENT, shift[i][lower]));
        added[e % 2] = e < 4 ? scores[i][e] : added[e % 2] + scores[i][e];
        scores[i][e] = GUARDED(scores[i][e]);
      }
      row_sum[i][lower] += added[0] + added[1];
    }
{% endmacro %}
{% macro to_weights() %}
    if (is_rescaled) EACH_ROW EACH_IN_ROW(e, ACCUMULATORS) acc[i][e] *= GUARDED(rescale[i][lower]);
    // Two blocks of scores are laid out exactly as one fragment of A is.
    UNROLL for (int i = 0; i < MMAS_M; i++) {
      UNROLL for (int slice = 0; slice < TILE_KEYS / 16; slice++) {
        const float *own = scores[i] + 8 * slice;
        weights[i][slice] = {{ narrow }}((float8)(own[0], own[1], own[2], own[3], own[4], own[5], own[6], own[7]));
{% if is_hopper %}
        PIN_FRAGMENT(weights[i][slice]);
{% endif %}
      }
{% if is_hopper %}
      PIN(acc[i], ACCUMULATORS);
{% endif %}
    }
{% endmacro %}
{# FlashAttention-3's pipeline: the values trail by a tile, and are multiplied during the next one's softmax. #}
{% macro overlapped_step(is_first) %}
    float scores[MMAS_M][SCORES];
{{ "    AWAIT_COPIES(0);" if is_first else await_values("kv_tile - 1") | trim("\n") }}
{{ start_scores() }}
{{- start_values("kv_tile - 1") if not is_first }}
    if (kv_tile + 1 < work.end_kv_tile) fill_key(ARGUMENTS, shared, KEY_BUFFER(kv_tile + 1), head, kv_tile + 1, 0, thread);
    fill_value(ARGUMENTS, shared, VALUE_BUFFER(kv_tile), head, 0, kv_tile, thread);
    COMMIT_COPIES;
    WGMMA_WAIT({{ 0 if is_first else 1 }});
    UNROLL for (int i = 0; i < MMAS_M; i++) PIN(scores[i], SCORES);
{{ softmax() }}
{% if not is_first %}
    UNROLL for (int i = 0; i < MMAS_M; i++) PIN(scores[i], SCORES);
{{ finish_values() }}
{% endif %}
{{ to_weights() }}
{% endmacro %}
{{ tiles.define(query) }}
{{ tiles.define(key) }}
{{ tiles.define(value) }}
#define BUFFER_BYTES (KEY_BYTES + VALUE_BYTES)
#define SCORES (TILE_KEYS / 2)
#define ACCUMULATORS (MMAS_N * 4)
#define EACH_ROW UNROLL for (int i = 0; i < MMAS_M; i++) UNROLL for (int lower = 0; lower < 2; lower++)
// Of a row's scores or accumulators, a lane holds two in every block of eight columns.
#define EACH_IN_ROW(e, count) UNROLL for (int e = 0; e < (count); e++) if (e / 2 % 2 == lower)

// Weights may reach 2 ** HEADROOM before anything is rescaled, as in FlashAttention-4.
#define HEADROOM 6
// A larger shift would be rounded too coarsely to join the multiply-add, so the scores have it subtracted first.
#define IS_FAR(score) (fabs((score) * TO_EXPONENT) > 64)
#define RESCALES(score) ((((score) - row_max[i][lower]) * TO_EXPONENT > HEADROOM) | IS_FAR(row_max[i][lower]))

#define QUERY (top + i * WARPS * 16 + lower * 8)
// Nothing is copied to the other rows of a short tile, and what was there before should cause no rescaling.
#define IS_REAL_ROW (QUERIES >= TILE_QUERIES || QUERY < QUERIES)
#define KEY(e) (kv_tile * TILE_KEYS + (int)(lane % 4 * 2) + (e) / 4 * 8 + (e) % 2)
// The last key that no query of the tile lies before.
#define COMMON_KEY LAST_KEY(EARLIEST(tile * TILE_QUERIES))
#define IS_LATE_TILE(kv_tile) (((kv_tile) + 1) * TILE_KEYS - 1 > COMMON_KEY)
{% if isolates_values %}
// The sign bit of each 16-bit float whose exponent is all ones.
#define NOT_FINITE(pairs) ((((pairs) & {{ "0x7c007c00) + 0x04000400" if type == "f16" else "0x7f807f80) + 0x00800080" }}) & 0x80008000)
{% endif %}
#define KEY_BUFFER(kv_tile) (QUERY_BYTES + (uint)(kv_tile) % 2 * BUFFER_BYTES)
#define VALUE_BUFFER(kv_tile) (KEY_BUFFER(kv_tile) + KEY_BYTES)

KERNEL(run) {
  local uint4 shared[(QUERY_BYTES + 2 * BUFFER_BYTES) / 16] __attribute__((aligned(1024)));
{% if target.emulated %}
  DECLARE_EXCHANGE;
{% endif %}
  RESIDENT({{ resident_groups }});
  const uint thread = get_local_id(0), lane = thread % 32, warp = thread / 32;
  const Work work = own_work(ARGUMENTS);
  const index_t head = work.head, tile = work.tile, offset = work.offset, top = tile * TILE_QUERIES + warp * 16 + lane / 4;
  int kv_tile = work.first_kv_tile;
{% if isolates_values %}
  local int has_removed_values;
  if (thread == 0) has_removed_values = 0;
{% endif %}

  float acc[MMAS_M][ACCUMULATORS], row_max[MMAS_M][2], row_sum[MMAS_M][2], shift[MMAS_M][2];
  uint4 weights[MMAS_M][TILE_KEYS / 16];
  EACH_ROW {
    row_max[i][lower] = -INFINITY, row_sum[i][lower] = shift[i][lower] = 0;
    EACH_IN_ROW(e, ACCUMULATORS) acc[i][e] = 0;
  }
  fill_query(ARGUMENTS, shared, 0, head, tile, 0, thread);
  fill_key(ARGUMENTS, shared, KEY_BUFFER(kv_tile), head, kv_tile, 0, thread);
{% if tiling.overlaps_softmax %}
  COMMIT_COPIES;
  {
{{ overlapped_step(true) | trim("\n") }}
  }
  _Pragma("unroll 1") for (kv_tile++; kv_tile < work.end_kv_tile; kv_tile++) {
{{ overlapped_step(false) | trim("\n") }}
  }
  {
{{ await_values("kv_tile - 1") }}
{{- start_values("kv_tile - 1") }}
{{- finish_values() | trim("\n") }}
  }
{% else %}
  fill_value(ARGUMENTS, shared, VALUE_BUFFER(kv_tile), head, 0, kv_tile, thread);
  COMMIT_COPIES;

  _Pragma("unroll 1") for (; kv_tile < work.end_kv_tile; kv_tile++) {
    float scores[MMAS_M][SCORES];
{{ await_values("kv_tile") }}
{{- start_scores() if is_hopper }}
    if (kv_tile + 1 < work.end_kv_tile) {
      fill_key(ARGUMENTS, shared, KEY_BUFFER(kv_tile + 1), head, kv_tile + 1, 0, thread);
      fill_value(ARGUMENTS, shared, VALUE_BUFFER(kv_tile + 1), head, 0, kv_tile + 1, thread);
    }
    COMMIT_COPIES;
  {% if is_hopper %}
    WGMMA_WAIT(0);
    UNROLL for (int i = 0; i < MMAS_M; i++) PIN(scores[i], SCORES);
  {% else %}
    EACH_ROW EACH_IN_ROW(e, SCORES) scores[i][e] = 0;
    UNROLL for (int slice = 0; slice < {{ key.chunks // 2 }}; slice++) {
      uint4 a[MMAS_M];
      UNROLL for (int i = 0; i < MMAS_M; i++) a[i] = query_fragment(0, (i * WARPS + warp) * 16, slice);
      UNROLL for (int j = 0; j < TILE_KEYS / 8; j += 2) {
        const uint4 b = key_fragment(KEY_BUFFER(kv_tile), j * 8, slice);
        UNROLL for (int i = 0; i < MMAS_M; i++) {
          mma(scores[i] + 4 * j, a[i], b.lo);
          mma(scores[i] + 4 * j + 4, a[i], b.hi);
        }
      }
    }
  {% endif %}

{{ softmax() }}
{{ to_weights() }}
  {% if is_hopper %}
{{ start_values("kv_tile") }}
{{- finish_values() | trim("\n") }}
  {% else %}
    UNROLL for (int slice = 0; slice < TILE_KEYS / 16; slice++)
      UNROLL for (int j = 0; j < MMAS_N; j += 2) {
        const uint4 b = value_fragment(VALUE_BUFFER(kv_tile), j * 8, slice);
        UNROLL for (int i = 0; i < MMAS_M; i++) {
          mma(acc[i] + 4 * j, weights[i][slice], b.lo);
          mma(acc[i] + 4 * j + 4, weights[i][slice], b.hi);
        }
      }
  {% endif %}
  }
  {% if merge %}
  AWAIT_COPIES(0);  // A split may have had no keys.
  {% endif %}
{% endif %}
{% if isolates_values %}
  if (has_removed_values)
    _Pragma("unroll 1") for (index_t key = max(COMMON_KEY + 1, (index_t)work.first_kv_tile * TILE_KEYS); key < (index_t)work.end_kv_tile * TILE_KEYS; key++)
      UNROLL for (int block = 0; block < MMAS_N; block++) {
        const float2 pair = load_not_finite(ARGUMENTS, head, key, block * 4 + lane % 4);
        EACH_ROW if (!IS_HIDDEN(key, QUERY)) acc[i][4 * block + 2 * lower] += pair.x, acc[i][4 * block + 2 * lower + 1] += pair.y;
      }
{% endif %}

  const index_t batch = work.split * HEADS + head;
  EACH_ROW {
    float whole = row_sum[i][lower] + shuffle_xor(row_sum[i][lower], 1);
    whole += shuffle_xor(whole, 2);
    const float factor = finish_row(ARGUMENTS, batch, QUERY, lane % 4 == 0, row_max[i][lower], whole);
    UNROLL for (int block = 0; block < MMAS_N; block += 4) {
      {{ tiles.store_columns("acc[i] + 4 * block", "QUERY", "block * 8", false, width, "factor * ") | trim | indent(6) }}
    }
  }
}
{% endblock %}
