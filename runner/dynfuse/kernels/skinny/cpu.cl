{% extends "emit/base.cl" %}
{% import "emit/cpu.cl" as cpu %}
{% import "skinny/common.cl" as skinny with context %}

{% macro stored_factor(name) %}find_{{ name }}s(ARGUMENTS, pair, member)[(uint)piece / {{ format.factors[name].group // 16 }}]{% endmacro %}

{% block kernels %}
{{ cpu.prefetch(3) }}
#define EACH_SUM UNROLL for (int row = 0; row < VECTORS; row++){{ if_real }} UNROLL for (int member = 0; member < 2; member++)

INLINE float16 load_weights(global const {{ weight_type }} *weights, index_t piece) {
{% if format.bits == 4 %}
  const uint16 words = (uint16)((uint8)weights[2 * piece], (uint8)weights[2 * piece + 1]);
  return convert_float16(as_int16(words << {{ skinny.nibble_shifts(16) }}) >> 28);
{% elif format.bits == 8 %}
  return convert_float16(vload16(piece, weights));
{% elif format.bits == 16 %}
  return {{ widen_weights }}(as_uint8(vload16(piece, weights)));
{% else %}
  return vload16(piece, weights);
{% endif %}
}

// A core's own prefetcher asks for too few lines at a time, and starts anew in each page.
INLINE void prefetch_bytes(global const void *weights, index_t start, int count) {
  for (int byte = 0; byte < count; byte += 64) PREFETCH((size_t)weights + start + byte);
}

{{ cpu.sum_of() }}

{% if format.group %}
// A sum of codes times large inputs may overflow before it is scaled. Such a result is redone with the scaled weights.
INLINE float checked(TENSORS, float product, index_t pair, int member, const float16 *vector) {
  if (fabs(product) < INFINITY) return product;
  float16 sums = 0;
  _Pragma("unroll 1") for (index_t piece = 0; piece < PIECES; piece++) {
    const float scale = widen_scale(find_scales(ARGUMENTS, pair, member)[(uint)piece / {{ format.group // 16 }}]);
    sums = fma(load_weights(find_weights(ARGUMENTS, pair, member), piece) * scale{{ " + (%s)" % skinny.addend(stored_factor) if format.has_addend }}, vector[piece], sums);
  }
  return sum_of(sums);
}

{% endif %}
KERNEL(run) {
  const index_t first = get_group_id(0) * GROUP_PAIRS;
  for (int member = 0; member < 2; member++) prefetch_bytes(find_weights(ARGUMENTS, first, member), 0, AHEAD);

  float16 vectors[VECTORS][PIECES];
  for (index_t row = 0; row < {{ real_vectors }}; row++) {
    {{ skinny.reductions(0) | trim | indent(4) }}
    for (index_t piece = 0; piece < PIECES; piece++) vectors[row][piece] = load_vector(ARGUMENTS, row, piece, totals);
  }

  for (index_t start = first; start < first + GROUP_PAIRS; start += STEP) {
    float products[STEP][VECTORS][2];
    for (index_t pair = start; pair < start + STEP; pair++) {
      global const {{ weight_type }} *weights[2] = {find_weights(ARGUMENTS, pair, 0), find_weights(ARGUMENTS, pair, 1)};
{% if format.group %}
      global const {{ factor_types.scale }} *scales[2] = {find_scales(ARGUMENTS, pair, 0), find_scales(ARGUMENTS, pair, 1)};
{% endif %}
      float16 sums[VECTORS][2];
      EACH_SUM sums[row][member] = 0;
      // A block of pieces has one scale.
      for (index_t piece = 0; piece < PIECES; piece += BLOCK) EACH_SUM {
        if (row == 0) prefetch_bytes(weights[member], piece * PIECE_BYTES + AHEAD, BLOCK * PIECE_BYTES);
        float16 block = load_weights(weights[member], piece) * vectors[row][piece];
        UNROLL for (int each = 1; each < BLOCK; each++)
          block = fma(load_weights(weights[member], piece + each), vectors[row][piece + each], block);
{% if format.group %}
        const float scale = widen_scale(scales[member][(uint)piece / {{ format.group // 16 }}]);
        sums[row][member] = fma(block, (float16)scale, sums[row][member]);
  {% if format.has_addend %}
        const float addend = {{ skinny.addend(stored_factor) }};
        UNROLL for (int each = 0; each < BLOCK; each++) sums[row][member] = fma(vectors[row][piece + each], (float16)addend, sums[row][member]);
  {% endif %}
{% else %}
        sums[row][member] += block;
{% endif %}
      }
      EACH_SUM products[pair - start][row][member] = sum_of(sums[row][member]);
    }
{% if format.group %}
    float total = 0;
    UNROLL for (int at = 0; at < STEP; at++) EACH_SUM total += products[at][row][member];
    if (!(fabs(total) < INFINITY))
      _Pragma("unroll 1") for (int each = 0; each < STEP * VECTORS * 2; each++) {
        const int at = each / (VECTORS * 2), row = each / 2 % VECTORS, member = each % 2;
       {{ if_real }} products[at][row][member] = checked(ARGUMENTS, products[at][row][member], start + at, member, vectors[row]);
      }
{% endif %}
    // An epilogue is one long chain of instructions, so a few in a row take little longer than one.
    for (int at = 0; at < STEP; at++)
      for (int row = 0; row < {{ real_vectors }}; row++) epilogue(ARGUMENTS, row, start + at, products[at][row][0], products[at][row][1]);
  }
}
{% endblock %}
