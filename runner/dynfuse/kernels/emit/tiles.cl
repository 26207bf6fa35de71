{# Operand tiles for tensor cores: how they are laid out, filled and read. #}

{% macro swizzle(tile) %}
{% set name, panel = tile.name, tile.panel %}
// Panels of {{ panel * 16 }}-byte rows. The XOR puts the same chunk of eight rows in different banks.
INLINE uint {{ name }}_swizzle(uint row, uint chunk) {
  return (chunk / {{ panel }} * {{ tile.rows }} + row) * {{ panel * 16 }} + ((chunk ^ row / {{ 8 // panel }}) % {{ panel }}) * 16;
}
{% endmacro %}

{% macro define(tile) %}
{% set name, panel = tile.name, tile.panel %}
#define {{ name | upper }}_BYTES {{ tile.nbytes }}
{{ swizzle(tile) }}
INLINE void fill_{{ name }}(TENSORS, local uint4 *shared, uint to, index_t batch, index_t mn_tile, index_t k_tile, uint thread) {
{% set pieces = 16 // tile.piece_bytes %}
  const uint row = thread % COPY_THREADS / {{ panel * pieces }}, chunk = thread % {{ panel * pieces }};
{% set within = "chunk / %d) + chunk %% %d * %d" % (pieces, pieces, tile.piece_bytes) if pieces > 1 else "chunk)" %}
  copy_{{ name }}(ARGUMENTS, batch, mn_tile, k_tile, row, chunk, shared, to + {{ name }}_swizzle(row, {{ within }});
}

{{ descriptor(tile) if is_hopper else fragment(tile) -}}
{% endmacro %}

{% macro descriptor(tile) %}
{% set name, panel = tile.name, tile.panel %}
// How wgmma finds the tile from `mn` on, at the `slice`th 32 bytes of K: an address, two strides, a swizzle.
INLINE ulong {{ name }}_descriptor(local uint4 *shared, uint from, uint mn, uint slice) {
  {% if tile.transposed %}
  const uint offset = (mn / {{ panel * 8 }} * {{ tile.rows }} + slice * 16) * {{ panel * 16 }};
  {% else %}
  const uint offset = (slice * 2 / {{ panel }} * {{ tile.rows }} + mn) * {{ panel * 16 }} + slice * 2 % {{ panel }} * 16;
  {% endif %}
  const uint address = (uint)(size_t)shared / 16 % (1 << 14) + from / 16 + offset / 16;
  return upsample({{ panel * 8 }}u | {{ {8: 1, 4: 2, 2: 3}[panel] }}u << 30, address + ({{ tile.rows * panel if tile.transposed else 1 }}u << 16));
}
{% endmacro %}

{% macro fragment(tile) %}
{% set name = tile.name %}
// The 16 rows of A or columns of B from `mn` on, at the `slice`th 32 bytes of K, in the order that mma takes them.
{% set mn_half, k_half = ("lane / 8 % 2", "lane / 16") if tile.is_a else ("lane / 16", "lane / 8 % 2") %}
#define {{ name }}_fragment(from, mn, slice) \
  {% if tile.transposed %}
  load_matrices_transposed(shared, (from) + {{ name }}_swizzle((slice) * 16 + {{ k_half }} * 8 + lane % 8, (mn) / 8 + {{ mn_half }}))
  {% else %}
  load_matrices(shared, (from) + {{ name }}_swizzle((mn) + {{ mn_half }} * 8 + lane % 8, (slice) * 2 + {{ k_half }}))
  {% endif %}
{% endmacro %}

{# Declare `pairs`, a lane's `count` columns of the 4 * `count` in the accumulators `acc`. `lower` picks row r + 8 rather than r.
   Unless B is interleaved, they are 8 floats. #}
{% macro adjacent_columns(acc, is_interleaved, type="float", count=8) %}
{{ type }}2 pairs[{{ count // 2 }}];
UNROLL for (int p = 0; p < {{ count // 2 }}; p++) pairs[p] = ({{ type }}2)(({{ acc }})[4 * p + 2 * lower], ({{ acc }})[4 * p + 2 * lower + 1]);
{% if not is_interleaved %}
// Transpose the quad's pairs, so that each lane has 8 adjacent columns.
UNROLL for (int distance = 1; distance <= 2; distance *= 2)
  UNROLL for (int p = 0; p < 4; p++) {
    if (p & distance) continue;
    const bool is_upper = lane & distance;
    const float2 first = pairs[p], second = pairs[p + distance], sent = is_upper ? first : second;
    const float2 received = (float2)(shuffle_xor(sent.x, distance), shuffle_xor(sent.y, distance));
    pairs[p] = is_upper ? received : first;
    pairs[p + distance] = is_upper ? second : received;
  }
{% endif %}
{% endmacro %}

{# Pass a `run` of the two rows that a lane has a share of, `m` and `m` + 8, to `reduce_row`. Its results replace the `columns` in the
   accumulators `acc`, in the order that an interleaved B gives. #}
{% macro reduce_rows(acc, m, run, columns, is_interleaved) %}
{% set vectors = (columns + 31) // 32 %}
UNROLL for (int lower = 0; lower < 2; lower++) {
  float8 results[{{ vectors }}];
  UNROLL for (int vector = 0; vector < {{ vectors }}; vector++) {
    {{ adjacent_columns(acc ~ " + 16 * vector", is_interleaved) | trim | indent(4) }}
    results[vector] = (float8)(pairs[0], pairs[1], pairs[2], pairs[3]);
  }
{% if vectors > 1 %}
  // A fresh id makes each row load its bias and the like again. Keeping them would take too many registers.
{% endif %}
  reduce_row(ARGUMENTS, batch, {{ m }} + lower * 8, {{ run }}, {{ "work_item()" if vectors > 1 else "lane" }} % 4, results{{ ", exchange" if target.emulated }});
  UNROLL for (int vector = 0; vector < {{ vectors }}; vector++) {
    float *own = {{ acc }} + 16 * vector + 2 * lower;
    {% for each in range(8) %}own[{{ each // 2 * 4 + each % 2 }}] = results[vector].s{{ each }}{{ ";" if loop.last else ", " }}{% endfor +%}
  }
}
{% endmacro %}

{# Store 32 columns of row `m` from the accumulators `acc`, from column `n` on. A lane has runs of `run` adjacent ones.
   With runs of 16, it is 64 columns. #}
{% macro store_columns(acc, m, n, is_interleaved, width, factor="", run=8, hook="epilogue", type="float") %}
{% set count = [run, 8] | max %}
{{ adjacent_columns(acc, is_interleaved, type, count) -}}
const {{ type }}{{ count }} result = {{ factor }}({{ type }}{{ count }})({% for each in range(count // 2) %}pairs[{{ each }}]{{ ", " if not loop.last }}{% endfor %});
{% for first in range(0, count, run) %}
{% set part = "result" if run == count else "result.s" ~ "01234567"[first:first + run] %}
{{ store_vector(part, run, width, m, n ~ " + lane % 4 * " ~ run ~ (" + %d" % (4 * first) if first else ""), hook) -}}
{% endfor %}
{% endmacro %}

{# As `store_columns`, for rows that are badly aligned. A quad's stores would fill parts of sectors, so a warp passes `columns`
   of its 8 rows through its own part of `staged`, and its lanes store long runs. #}
{% macro store_staged_rows(acc, m, n, is_interleaved, width, columns, pitch, type="float") %}
const uint line_floats = {{ pitch }}, vectors = {{ columns // width }};
local {{ type }} *lines = (local {{ type }} *)staged + warp * 8 * line_floats;
SYNC_WARP;
UNROLL for (int first = 0; first < {{ columns }}; first += 32) {
  {{ adjacent_columns(acc ~ " + first / 2", is_interleaved, type) | trim | indent(2) }}
  local {{ type }}4 *own = (local {{ type }}4 *)(lines + lane / 4 * line_floats + first + lane % 4 * 8);
  own[0] = ({{ type }}4)(pairs[0], pairs[1]), own[1] = ({{ type }}4)(pairs[2], pairs[3]);
}
SYNC_WARP;
UNROLL for (uint first = 0; first < 8 * vectors; first += 32) {
  const uint row = first / vectors + lane / vectors, vector = first % vectors + lane % vectors;
  const {{ vector_of(type, width) }} result = ((local {{ vector_of(type, width) }} *)(lines + row * line_floats))[vector];
  epilogue(ARGUMENTS, batch, {{ m }} - lane / 4 + row, ({{ n }}) / {{ width }} + vector, result);
}
{% endmacro %}

{# Store results whose memory runs along M. WARPS_M adjacent warps each bring 16 rows of the same `blocks` blocks of 8 columns,
   from `acc` on and from column `n` on. They transpose them in `staged`, which has STAGED_FLOATS for each such set of warps,
   and wait for each other with SYNC_WARPS_M. `m` and `exists` are expressions of `row`, which counts those warps' rows;
   each aligned run of `width` rows must be adjacent in M. If B is interleaved, a lane has 2 * blocks adjacent columns. #}
{% macro store_along_m(acc, m, n, is_interleaved, width, blocks=4, exists=none, type="float") %}
// A line of local memory for each column. The padding puts a quad's columns in different banks.
const uint line_floats = WARPS_M * 16 + 8, vectors = WARPS_M * 16 / {{ width }};
local {{ type }} *lines = (local {{ type }} *)staged + thread / (WARPS_M * 32) * STAGED_FLOATS;
SYNC_WARPS_M;
UNROLL for (int e = 0; e < {{ 4 * blocks }}; e++)
  lines[((e / 4 * 2 + e % 2) * 4 + thread % 4) * line_floats + thread / 32 % WARPS_M * 16 + e / 2 % 2 * 8 + thread % 32 / 4] = ({{ acc }})[e];
SYNC_WARPS_M;
UNROLL for (uint first = 0; first < {{ 8 * blocks }}; first += {{ 2 * width }}) {
  const uint row = thread % vectors * {{ width }}, line = first + thread % (WARPS_M * 32) / vectors;
  const uint column = {{ "line %% 4 * %d + line / 4" % (2 * blocks) if is_interleaved else "line / 8 * 8 + line % 4 * 2 + line / 4 % 2" }};
  const {{ vector_of(type, width) }} result = *(local {{ vector_of(type, width) }} *)(lines + line * line_floats + row);
  {{ "if (%s) " % exists if exists }}epilogue(ARGUMENTS, batch, ({{ m }}) / {{ width }}, {{ n }} + column, result);
}
{% endmacro %}

{% macro staging(blocks=4) %}
#define STAGED_FLOATS ({{ 8 * blocks }} * (WARPS_M * 16 + 8))
{% endmacro %}

{# Pass `count` adjacent results to the epilogue, which takes `width` at a time. #}
{% macro store_vector(result, count, width, m, n, hook="epilogue") %}
{% for piece in range(count // width) %}
{{ hook }}(ARGUMENTS, batch, {{ m }}, ({{ n }}) / {{ width }}{{ " + %d" % piece if piece }}, {{ result }}{{ ".s" ~ "01234567"[piece * width:(piece + 1) * width] if width < count }});
{% endfor %}
{% endmacro %}
