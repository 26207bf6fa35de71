{% extends "base.cl" %}
{% import "ptx.cl" as ptx with context %}
{% import "tiles.cl" as tiles with context %}

{% block instructions %}
{{ ptx.shuffle() }}
{{ ptx.work_item() }}
{{ ptx.copies(false, is_hopper) }}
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

{% block kernels %}
{{ tiles.define(query, is_hopper) }}
{{ tiles.define(key, is_hopper) }}
{{ tiles.define(value, is_hopper) }}
#define STAGE_BYTES (KEY_BYTES + VALUE_BYTES)
#define SCORES (TILE_KEYS / 2)
#define SUMS (VALUE_BLOCKS * 4)
#define EACH_ROW UNROLL for (int i = 0; i < ROW_BLOCKS; i++) UNROLL for (int lower = 0; lower < 2; lower++)
// Of a row's scores or sums, a lane holds two in every block of eight columns.
#define EACH_IN_ROW(e, count) UNROLL for (int e = 0; e < (count); e++) if (e / 2 % 2 == lower)

#define QUERY (top + i * ROW_WARPS * 16 + lower * 8)
#define KEY(e) (step * TILE_KEYS + (int)(lane % 4 * 2) + (e) / 4 * 8 + (e) % 2)
#define KEY_STAGE(step) (QUERY_BYTES + (uint)(step) % 2 * STAGE_BYTES)
#define VALUE_STAGE(step) (KEY_STAGE(step) + KEY_BYTES)

KERNEL(run) {
  local uint4 shared[(QUERY_BYTES + 2 * STAGE_BYTES) / 16] __attribute__((aligned(1024)));
{% if target.emulated %}
  DECLARE_EXCHANGE;
{% endif %}
  RESIDENT({{ resident }});
  const uint thread = get_local_id(0), lane = thread % 32, warp = thread / 32;
  // Late queries go first: under a causal mask they have the most keys.
  const index_t batch = get_group_id(0) / QUERY_TILES, tile = QUERY_TILES - 1 - get_group_id(0) % QUERY_TILES;
  const index_t top = tile * TILE_QUERIES + warp * 16 + lane / 4;
  const int steps = (max((index_t)LAST_KEY(tile * TILE_QUERIES + TILE_QUERIES - 1), (index_t)0) + TILE_KEYS) / TILE_KEYS;

  float sums[ROW_BLOCKS][SUMS], peak[ROW_BLOCKS][2], total[ROW_BLOCKS][2];
  EACH_ROW {
    peak[i][lower] = -INFINITY, total[i][lower] = 0;
    EACH_IN_ROW(e, SUMS) sums[i][e] = 0;
  }
  fill_query(ARGUMENTS, shared, 0, batch, tile, 0, thread);
  fill_key(ARGUMENTS, shared, KEY_STAGE(0), batch, 0, 0, thread);
  fill_value(ARGUMENTS, shared, VALUE_STAGE(0), batch, 0, 0, thread);
  COMMIT_COPIES;

  _Pragma("unroll 1") for (int step = 0; step < steps; step++) {
    float scores[ROW_BLOCKS][SCORES], origin[ROW_BLOCKS][2], rescale[ROW_BLOCKS][2];
    uint4 weights[ROW_BLOCKS][TILE_KEYS / 16];
    AWAIT_COPIES(0);
{% if is_hopper %}
    BEGIN_PRODUCTS;
    UNROLL for (int i = 0; i < ROW_BLOCKS; i++) {
      const uint side = i * ROW_WARPS * 16 + warp / 4 * 64;
      start_scores(scores[i], query_descriptor(shared, 0, side, 0), key_descriptor(shared, KEY_STAGE(step), 0, 0));
      UNROLL for (int slice = 1; slice < {{ key.chunks // 2 }}; slice++)
        add_scores(scores[i], query_descriptor(shared, 0, side, slice), key_descriptor(shared, KEY_STAGE(step), 0, slice));
    }
    COMMIT_PRODUCTS;
{% endif %}
    if (step + 1 < steps) {
      fill_key(ARGUMENTS, shared, KEY_STAGE(step + 1), batch, step + 1, 0, thread);
      fill_value(ARGUMENTS, shared, VALUE_STAGE(step + 1), batch, 0, step + 1, thread);
    }
    COMMIT_COPIES;
{% if is_hopper %}
    AWAIT_PRODUCTS(0);
    UNROLL for (int i = 0; i < ROW_BLOCKS; i++) PIN(scores[i], SCORES);
{% else %}
    EACH_ROW EACH_IN_ROW(e, SCORES) scores[i][e] = 0;
    UNROLL for (int slice = 0; slice < {{ key.chunks // 2 }}; slice++) {
      uint4 a[ROW_BLOCKS];
      UNROLL for (int i = 0; i < ROW_BLOCKS; i++) a[i] = query_fragment(0, (i * ROW_WARPS + warp) * 16, slice);
      UNROLL for (int j = 0; j < TILE_KEYS / 8; j += 2) {
        const uint4 b = key_fragment(KEY_STAGE(step), j * 8, slice);
        UNROLL for (int i = 0; i < ROW_BLOCKS; i++) {
          mma(scores[i] + 4 * j, a[i], b.lo);
          mma(scores[i] + 4 * j + 4, a[i], b.hi);
        }
      }
    }
{% endif %}

{% if not is_plain and mask_width == 2 %}
    EACH_ROW EACH_IN_ROW(e, SCORES) if (e % 2 == 0) {
      const float2 pair = masked_score(ARGUMENTS, batch, QUERY, KEY(e) >> 1, (float2)(scores[i][e], scores[i][e + 1]));
      scores[i][e] = pair.x, scores[i][e + 1] = pair.y;
    }
{% elif not is_plain %}
    EACH_ROW EACH_IN_ROW(e, SCORES) scores[i][e] = masked_score(ARGUMENTS, batch, QUERY, KEY(e), scores[i][e]);
{% endif %}
{% if has_edges %}
    if ((step + 1) * TILE_KEYS - 1 > LAST_KEY(tile * TILE_QUERIES))
      EACH_ROW EACH_IN_ROW(e, SCORES) scores[i][e] = KEY(e) > LAST_KEY(QUERY) ? -INFINITY : scores[i][e];
{% endif %}
    // The online softmax: weights are relative to the highest score so far, and a higher one rescales the sums.
    EACH_ROW {
      float highest = peak[i][lower];
      EACH_IN_ROW(e, SCORES) highest = fmax(highest, scores[i][e]);
      highest = fmax(highest, shuffle_xor(highest, 1));
      highest = fmax(highest, shuffle_xor(highest, 2));
      origin[i][lower] = highest == -INFINITY ? 0 : highest;
      rescale[i][lower] = power_of_two((peak[i][lower] - origin[i][lower]) * TO_EXPONENT);
      peak[i][lower] = highest;
    }
    EACH_ROW {
      float added[2] = {0, 0};
      EACH_IN_ROW(e, SCORES) {
        scores[i][e] = power_of_two((scores[i][e] - origin[i][lower]) * TO_EXPONENT);
        added[e % 2] = e < 4 ? scores[i][e] : added[e % 2] + scores[i][e];
      }
      total[i][lower] = fma(total[i][lower], rescale[i][lower], added[0] + added[1]);
    }

    // Two blocks of scores are laid out exactly as one left fragment is.
    EACH_ROW EACH_IN_ROW(e, SUMS) sums[i][e] *= rescale[i][lower];
    UNROLL for (int i = 0; i < ROW_BLOCKS; i++) {
      UNROLL for (int slice = 0; slice < TILE_KEYS / 16; slice++) {
        const float *own = scores[i] + 8 * slice;
        weights[i][slice] = {{ narrow }}((float8)(own[0], own[1], own[2], own[3], own[4], own[5], own[6], own[7]));
{% if is_hopper %}
        PIN_FRAGMENT(weights[i][slice]);
{% endif %}
      }
{% if is_hopper %}
      PIN(sums[i], SUMS);
{% endif %}
    }
{% if is_hopper %}
    BEGIN_PRODUCTS;
    UNROLL for (int slice = 0; slice < TILE_KEYS / 16; slice++)
      UNROLL for (int i = 0; i < ROW_BLOCKS; i++)
        add_values(sums[i], weights[i][slice], value_descriptor(shared, VALUE_STAGE(step), 0, slice));
    COMMIT_PRODUCTS;
    AWAIT_PRODUCTS(0);
    UNROLL for (int i = 0; i < ROW_BLOCKS; i++) PIN(sums[i], SUMS);
{% else %}
    UNROLL for (int slice = 0; slice < TILE_KEYS / 16; slice++)
      UNROLL for (int j = 0; j < VALUE_BLOCKS; j += 2) {
        const uint4 b = value_fragment(VALUE_STAGE(step), j * 8, slice);
        UNROLL for (int i = 0; i < ROW_BLOCKS; i++) {
          mma(sums[i] + 4 * j, weights[i][slice], b.lo);
          mma(sums[i] + 4 * j + 4, weights[i][slice], b.hi);
        }
      }
{% endif %}
  }

  EACH_ROW {
    float whole = total[i][lower] + shuffle_xor(total[i][lower], 1);
    whole += shuffle_xor(whole, 2);
    const float inverse = whole == 0 ? MASKED_ROW : 1 / whole;
    UNROLL for (int block = 0; block < VALUE_BLOCKS; block += 4) {
      {{ tiles.store_columns("sums[i] + 4 * block", "lower", "QUERY", "block * 8", false, width, "inverse * ") | trim | indent(6) }}
    }
  }
}
{% endblock %}
