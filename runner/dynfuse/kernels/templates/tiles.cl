{# Operand tiles for tensor cores: how they are laid out, filled and read. #}

{% macro define(tile, is_hopper) %}
{% set name, panel = tile.name, tile.panel %}
#define {{ name | upper }}_BYTES {{ tile.nbytes }}
// Panels of {{ panel * 16 }}-byte rows. The XOR puts the same chunk of eight rows in different banks.
INLINE uint {{ name }}_place(uint row, uint chunk) {
  return (chunk / {{ panel }} * {{ tile.rows }} + row) * {{ panel * 16 }} + ((chunk ^ row / {{ 8 // panel }}) % {{ panel }}) * 16;
}

INLINE void fill_{{ name }}(TENSORS, local uint4 *shared, uint to, index_t batch, index_t tile, index_t step, uint thread) {
  const uint row = thread % COPY_THREADS / {{ panel }}, chunk = thread % {{ panel }};
  copy_{{ name }}(ARGUMENTS, batch, tile, step, row, chunk, shared, to + {{ name }}_place(row, chunk));
}

{% if is_hopper %}
// How wgmma finds the sides from `side` on, at the `slice`th 32 bytes of depth: an address, two strides, a swizzle.
INLINE ulong {{ name }}_descriptor(local uint4 *shared, uint from, uint side, uint slice) {
  {% if tile.transposed %}
  const uint offset = (side / 64 * {{ tile.rows }} + slice * 16) * 128;
  {% else %}
  const uint offset = (slice * 2 / {{ panel }} * {{ tile.rows }} + side) * {{ panel * 16 }} + slice * 2 % {{ panel }} * 16;
  {% endif %}
  const uint address = (uint)(size_t)shared / 16 % (1 << 14) + from / 16 + offset / 16;
  return upsample({{ panel * 8 }}u | {{ {8: 1, 4: 2, 2: 3}[panel] }}u << 30, address + ({{ tile.rows * 8 if tile.transposed else 1 }}u << 16));
}
{% else %}
// 16 sides from `side` on, at the `slice`th 32 bytes of depth, in the order that mma takes them.
{% set half_side, half_depth = ("lane / 8 % 2", "lane / 16") if tile.is_left else ("lane / 16", "lane / 8 % 2") %}
#define {{ name }}_fragment(from, side, slice) \
  {% if tile.transposed %}
  load_matrices_transposed(shared, (from) + {{ name }}_place((slice) * 16 + {{ half_depth }} * 8 + lane % 8, (side) / 8 + {{ half_side }}))
  {% else %}
  load_matrices(shared, (from) + {{ name }}_place((side) + {{ half_side }} * 8 + lane % 8, (slice) * 2 + {{ half_depth }}))
  {% endif %}
{% endif %}
{% endmacro %}

{# Store 32 columns of one row of `sums`, from `column` on. `lower` picks row r + 8 rather than r. #}
{% macro store_columns(sums, lower, row, column, is_interleaved, width, finish="", turns=false) %}
float2 pairs[4];
UNROLL for (int j = 0; j < 4; j++) pairs[j] = (float2)(({{ sums }})[4 * j + 2 * {{ lower }}], ({{ sums }})[4 * j + 2 * {{ lower }} + 1]);
{% if not is_interleaved %}
// Transpose the quad's pairs, so that each lane has 8 adjacent columns.
UNROLL for (int distance = 1; distance <= 2; distance *= 2)
  UNROLL for (int j = 0; j < 4; j++) {
    if (j & distance) continue;
    const bool is_upper = lane & distance;
    const float2 first = pairs[j], second = pairs[j + distance], sent = is_upper ? first : second;
    const float2 received = (float2)(shuffle_xor(sent.x, distance), shuffle_xor(sent.y, distance));
    pairs[j] = is_upper ? received : first;
    pairs[j + distance] = is_upper ? second : received;
  }
{% endif %}
const float8 result = {{ finish }}(float8)(pairs[0], pairs[1], pairs[2], pairs[3]);
{% if turns %}
// Rows of odd length allow no vectors. Through local memory, a warp's lanes still get adjacent columns.
AWAIT_WARP;
turned[thread] = result;
AWAIT_WARP;
UNROLL for (int each = 0; each < 8; each++)
  store_result(ARGUMENTS, batch, {{ row }} - lane / 4 + each, {{ column }} + lane, ((local float *)turned)[(warp * 8 + each) * 32 + lane]);
{% else %}
{{ store_vector("result", 8, width, row, column ~ " + lane % 4 * 8") }}
{% endif %}
{% endmacro %}

{# Pass `count` adjacent results to the epilogue, which takes `width` at a time. #}
{% macro store_vector(result, count, width, row, column) %}
{% for piece in range(count // width) %}
store_result(ARGUMENTS, batch, {{ row }}, ({{ column }}) / {{ width }}{{ " + %d" % piece if piece }}, {{ result }}{{ ".s" ~ "01234567"[piece * width:(piece + 1) * width] if width < count }});
{% endfor %}
{% endmacro %}
