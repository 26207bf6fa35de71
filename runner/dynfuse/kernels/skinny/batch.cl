{# Skinny products of a batch of vectors. The weights are the A operand of the tensor cores, so 8 vectors fill an instruction.

                     TILE_VECTORS      A K tile of the weights, of their factors and of the vectors fills a buffer in
                     +---------+       local memory, and copies run ahead in a ring of PIPELINE_DEPTH buffers.
                     | vectors |       Vectors that have a norm are instead computed once, and held whole.
                     +---------+
        +---------+  +---------+       WARPS_N warps share a tile's rows, and WARPS_K its chunks. Their sums meet in
        | first   |  |         |       local memory, where the epilogue finds both members of a pair.
        | members |  |  sums   |
        +---------+  |         |       The weights don't depend on the kernel before, so their part of the ring
        | second  |  |         |       fills while that one is still running.
        +---------+  +---------+
#}
{% extends "emit/base.cl" %}
{% set is_hopper = on_wgmma %}
{% import "emit/ptx.cl" as ptx with context %}
{% import "emit/tiles.cl" as tiles with context %}
{% import "skinny/common.cl" as skinny with context %}
{# A pointer that is `restrict` would let a load move ahead of AWAIT_PREDECESSORS. #}
{% set loads_may_move = false %}

{% block instructions %}
{{ ptx.shuffle() if identities or target.emulated }}
{{ ptx.work_item() }}
{{ ptx.copies(false, streams) }}
{{ ptx.copy_once() }}
{{ ptx.arrival() if SPLIT_K > 1 }}
{% if on_wgmma %}
{{ ptx.wgmma_ordering() }}
{{ ptx.wgmma("wgmma", dtype, weight_tile, vector_tile) }}
{% else %}
{{ ptx.mma(dtype) }}
{% endif %}
{% if format.group and not format.byte_float %}
{{ ptx.subtract_pairs(dtype) }}
{{ ptx.bit_operations() }}
{% endif %}
{{ ptx.streaming() }}
{% endblock %}

{% macro across_vector(level) %}
UNROLL for (int distance = 16; distance; distance /= 2) total = combine{{ level }}(total, shuffle_xor(total, distance));
{% if VECTOR_THREADS > 32 %}
if (lane == 0) warp_totals[{{ level }}][thread / 32] = total;
barrier(CLK_LOCAL_MEM_FENCE);
local const float *others = warp_totals[{{ level }}] + own * (VECTOR_THREADS / 32);
total = others[0];
UNROLL for (int other = 1; other < VECTOR_THREADS / 32; other++) total = combine{{ level }}(total, others[other]);
{% endif %}
{% endmacro %}

{% block kernels %}
{% set sum_type = vector_of("float", EPILOGUE_PAIRS) %}
#define TILE_ROWS (2 * TILE_PAIRS)
#define TILE_PIECES (TILE_CHUNKS * CHUNK_PIECES)
#define ACCUMULATORS ((TILE_VECTORS + 7) / 8 * 4)
#define ROW_PITCH (TILE_ROWS + 4)
#define ITEMS (TILE_VECTORS * TILE_PAIRS / EPILOGUE_PAIRS)
{% if on_wgmma %}
{{ tiles.swizzle(weight_tile) }}
{{ tiles.swizzle(vector_tile) }}
{{ tiles.descriptor(weight_tile) }}
{{ tiles.descriptor(vector_tile) }}
{% else %}
// Panels of 128-byte rows. Eight lanes read four chunks of two rows at once, which the XOR puts in different banks.
INLINE uint weight_swizzle(uint row, uint chunk) { return (chunk / 8 * TILE_ROWS + row) * 128 + (chunk % 8 ^ row % 2 * 4) * 16; }
INLINE uint vector_swizzle(uint row, uint piece) {
  return (piece / 8 * TILE_VECTORS + row) * 128 + (piece % 8 ^ {{ {1: "row % 2 * 4", 2: "row % 2", 4: "(row % 2 * 2 + piece / 8 % 2)"}[CHUNK_PIECES] }}) * 16;
}
{% endif %}

{% if format.group %}
typedef struct { {% for name, type in factor_types.items() %}{{ type }} {{ name }}; {% endfor %}} Factors;

{% endif %}
{% if format.byte_float %}
INLINE uint4 widened(uint2 bits{{ ", const Factors *own" if format.group }}) {
  {% if format.group %}
  const float8 values = widen_byte_floats(bits){{ " - widen_zero(own->zero)" if format.zero }};
  return {{ narrow }}(fma(values, (float8)widen_scale(own->scale), (float8){{ "widen_offset(own->offset)" if format.offset else "0" }}));
  {% else %}
  return {{ unpack or narrow ~ "(widen_byte_floats(bits))" }};
  {% endif %}
}

{% elif format.group %}
// In these two numbers the last bit is worth 1, so an integer can be put there and the number subtracted.
#define MAGIC {{ "0x64006400" if dtype == "f16" else "0x43004300" }}u
// Codes 2 * pair and 2 * pair + 1 of a chunk, as 16-bit floats.
INLINE uint code_pair(uint4 bits, int pair) {
  const uint words[4] = {bits.s0, bits.s1, bits.s2, bits.s3};
{% if format.bits == 4 %}
  const uint word = words[pair / 4], spread = permute_bytes(word, word >> 4, 0x4400 + pair % 4 * 0x1111);
  return subtract_pairs(and_xor(spread, 0x000f000f, MAGIC | 0x00080008), MAGIC | 0x00080008);
{% else %}
  const uint spread = permute_bytes(words[pair / 2], 0, pair % 2 ? 0x3322 : 0x1100);
  return subtract_pairs(and_xor(spread, 0x007f007f, MAGIC), and_xor(spread, 0x00800080, MAGIC));
{% endif %}
}

{{ ptx.fma_pairs(dtype, narrow_pair, widen_pair) if scales_in_pairs }}
INLINE uint dequantized(uint codes, const Factors *own) {
{% if scales_in_pairs %}
  {% if format.zero %}
  codes = subtract_pairs(codes, {{ narrow_pair }}((float2)widen_zero(own->zero)));
  {% endif %}
  return fma_pairs(codes, own->scale * 0x10001u, {{ "own->offset * 0x10001u" if format.offset else "0x80008000" }});
{% else %}
  const float2 values = {{ widen_pair }}(codes){{ " - widen_zero(own->zero)" if format.zero }};
  return {{ narrow_pair }}(fma(values, (float2)widen_scale(own->scale), (float2){{ "widen_offset(own->offset)" if format.offset else "0" }}));
{% endif %}
}

{% endif %}
// Where a work-item's pieces of the first K tile are. Those of later tiles are at constant distances.
typedef struct { {% for each in streams %}global const uchar *{{ each.name }}s[{{ each.turns }}]; {% endfor %}} Sources;

{# The row (/) or the piece (%) of a work-item's copy. Where it can, this leaves the compiler a constant for each turn. #}
{% macro place(first, sign, pieces) -%}
{{ "%s %s %d + thread %s %d" % (first, sign, pieces, sign, pieces) if THREADS % pieces == 0 else "(%s + thread) %s %d" % (first, sign, pieces) }}
{%- endmacro %}
{% macro each_piece(stream) -%}
UNROLL for (uint turn = 0; turn < {{ stream.turns }}; turn++) {
  const uint row = {{ place("turn * THREADS", "/", stream.pieces) }}, piece = {{ place("turn * THREADS", "%", stream.pieces) }};
{%- endmacro %}
INLINE void find_sources(TENSORS, Sources *sources, index_t first_pair, uint thread) {
{% for each in streams %}
  {{ each_piece(each) | indent(2) }}
    sources->{{ each.name }}s[turn] =
      (global const uchar *)find_{{ each.name }}s(ARGUMENTS, first_pair + row % TILE_PAIRS, row / TILE_PAIRS % 2) + piece * {{ each.piece_bytes }};
  }
{% endfor %}
}

INLINE void copy_weights(local uint4 *shared, uint to, const Sources *sources, uint k_tile, uint thread) {
{% for each in streams %}
  {{ each_piece(each) | indent(2) }}
    const uint start = k_tile * {{ each.tile_bytes }};
    const bool exists = {{ "start + piece * %d < %d" % (each.piece_bytes, each.row_bytes) if each.row_bytes < SPLIT_K * K_TILES * each.tile_bytes else "true" }};
    {{ "if (row < TILE_ROWS) " if each.turns * THREADS > 2 * TILE_PAIRS * each.pieces }}copy_{{ "once" if loop.first else "async" if each.piece_bytes == 16 else "async_%d" % each.piece_bytes }}(
      shared, to + {{ "weight_swizzle(row, piece)" if loop.first else "%d + row * %d + piece * %d" % (each.start, each.pitch, each.piece_bytes) }},
      sources->{{ each.name }}s[turn] + start, exists ? {{ each.piece_bytes }} : 0);
  }
{% endfor %}
}

{% if not is_held %}
INLINE void copy_vectors(TENSORS, local uint4 *shared, uint to, index_t first_vector, uint k_tile, uint thread) {
  UNROLL for (uint first = 0; first < TILE_VECTORS * TILE_PIECES; first += THREADS) {
    const uint row = {{ place("first", "/", TILE_CHUNKS * CHUNK_PIECES) }}, piece = {{ place("first", "%", TILE_CHUNKS * CHUNK_PIECES) }};
    if ((first + THREADS <= TILE_VECTORS * TILE_PIECES || row < TILE_VECTORS) && (VECTORS % TILE_VECTORS == 0 || first_vector + row < VECTORS))
      copy_vector(ARGUMENTS, first_vector + row, k_tile * TILE_PIECES + piece, shared, to + vector_swizzle(row, piece));
  }
}

{% endif %}
// An item is one vector's results for a few adjacent pairs.
#define EACH_ITEM(first, step) _Pragma("unroll 1") for (uint item = first; item < ITEMS; item += step)
#define ITEM_VECTOR (item / (TILE_PAIRS / EPILOGUE_PAIRS))
#define ITEM_PAIR (item % (TILE_PAIRS / EPILOGUE_PAIRS) * EPILOGUE_PAIRS)
#define FIRST_VECTOR(tile) ((index_t)((tile) % VECTOR_TILES * TILE_VECTORS))
#define FIRST_PAIR(tile) ((index_t)((tile) / VECTOR_TILES * TILE_PAIRS))
#define ITEM_EXISTS (VECTORS % TILE_VECTORS == 0 || FIRST_VECTOR(tile) + ITEM_VECTOR < VECTORS)
#define ITEM FIRST_VECTOR(tile) + ITEM_VECTOR, FIRST_PAIR(tile) + ITEM_PAIR
{% if SPLIT_K > 1 %}
#define PARTIAL(split, member) ((global {{ sum_type }} *){{ partials.name }})[((tile * SPLIT_K + (split)) * 2 + (member)) * ITEMS + item]

INLINE void merge_item(TENSORS, uint tile, uint item) {
  {{ sum_type }} first = PARTIAL(0, 0), second = PARTIAL(0, 1);
  UNROLL for (int split = 1; split < SPLIT_K; split++) first += PARTIAL(split, 0), second += PARTIAL(split, 1);
  epilogue(ARGUMENTS, ITEM, first, second);
}
{% endif %}

KERNEL(run) {
  local uint4 shared[LOCAL_BYTES / 16] __attribute__((aligned(1024)));
{% if identities and VECTOR_THREADS > 32 %}
  local float warp_totals[{{ identities | length }}][THREADS / 32];
{% endif %}
{% if target.emulated %}
  DECLARE_EXCHANGE;
{% endif %}
  RESIDENT(2);
  const uint thread = get_local_id(0), lane = thread % 32, warp_n = thread / 32 % WARPS_N, warp_k = thread / 32 / WARPS_N;
  const uint tile = {{ own_group }} / SPLIT_K, split = {{ own_group }} % SPLIT_K, first_k_tile = split * K_TILES;

  RELEASE_SUCCESSORS;
{% if is_chosen %}
  AWAIT_PREDECESSORS;
{{ skinny.skip_unneeded("FIRST_VECTOR(tile)") -}}
{% endif %}
  Sources sources;
  find_sources(ARGUMENTS, &sources, FIRST_PAIR(tile), thread);
  _Pragma("unroll 1") for (uint k_tile = 0; k_tile < PIPELINE_DEPTH; k_tile++) {
    copy_weights(shared, k_tile * BUFFER_BYTES, &sources, first_k_tile + k_tile, thread);
{% if is_held %}
    COMMIT_COPIES;
{% endif %}
  }
{% if is_held and target.has_ptx %}
  for (index_t piece = thread; piece < PIECES; piece += THREADS) touch_constants(ARGUMENTS, 0, piece);
{% endif %}
  AWAIT_PREDECESSORS;

{% if is_held %}
  _Pragma("unroll 1") for (uint first = 0; first < TILE_VECTORS; first += THREADS / VECTOR_THREADS) {
    const uint own = first + thread / VECTOR_THREADS;
    const index_t row = min(FIRST_VECTOR(tile) + (index_t)own, (index_t)VECTORS - 1);
    {{ skinny.reductions("thread % VECTOR_THREADS", across_vector, "VECTOR_THREADS") | trim | indent(4) }}
    _Pragma("unroll 8") for (uint start = 0; start < K_TILES * TILE_PIECES; start += VECTOR_THREADS) {
      const uint piece = start + thread % VECTOR_THREADS;
      const uint4 bits = {{ narrow }}(load_vector(ARGUMENTS, row, min(piece, PIECES - 1u), totals));
      if (own < TILE_VECTORS && piece < K_TILES * TILE_PIECES)
        shared[(PIPELINE_DEPTH * BUFFER_BYTES + vector_swizzle(own, piece)) / 16] = piece < PIECES ? bits : (uint4)0;
    }
  }
{% else %}
  _Pragma("unroll 1") for (uint k_tile = 0; k_tile < PIPELINE_DEPTH; k_tile++) {
    copy_vectors(ARGUMENTS, shared, k_tile * BUFFER_BYTES + VECTORS_START, FIRST_VECTOR(tile), first_k_tile + k_tile, thread);
    COMMIT_COPIES;
  }
{% endif %}
{% if target.has_ptx and not tiling.merges %}
  EACH_ITEM(thread, THREADS) if (ITEM_EXISTS) touch_epilogue(ARGUMENTS, ITEM);
{% endif %}

  float acc[MMAS_N][ACCUMULATORS];
  UNROLL for (int i = 0; i < MMAS_N; i++) UNROLL for (int e = 0; e < ACCUMULATORS; e++) acc[i][e] = 0;
{% if on_wgmma %}
  PIN(acc[0], ACCUMULATORS);
{% endif %}
  uint from = 0, previous = 0;
  _Pragma("unroll 1") for (uint k_tile = 0; k_tile < K_TILES; k_tile++) {
    AWAIT_COPIES({{ [PIPELINE_DEPTH - 2, 0] | max }});
    const uint vectors = {{ "PIPELINE_DEPTH * BUFFER_BYTES + k_tile * TILE_VECTORS * TILE_PIECES * 16" if is_held else "from + VECTORS_START" }};
{% if on_wgmma %}
    WGMMA_FENCE;
    UNROLL for (uint step = 0; step < TILE_CHUNKS / 2 / WARPS_K; step++) {
      const uint slice = step * WARPS_K + warp_k;
      wgmma(acc[0], weight_descriptor(shared, from, warp_n / 4 * 64, slice), vector_descriptor(shared, vectors, 0, slice));
    }
    WGMMA_COMMIT;
{% endif %}
    // The buffer that this refills was last read before the barrier above.
    const uint ahead = k_tile + PIPELINE_DEPTH - 1;
    if (k_tile && ahead < K_TILES) {
      copy_weights(shared, previous, &sources, first_k_tile + ahead, thread);
{% if not is_held %}
      copy_vectors(ARGUMENTS, shared, previous + VECTORS_START, FIRST_VECTOR(tile), first_k_tile + ahead, thread);
{% endif %}
    }
    if (k_tile) COMMIT_COPIES;
{% if on_wgmma %}
    WGMMA_WAIT(0);
{% else %}
    // Each lane of a quad takes a whole chunk, and so one scale. `mma` needs only that A and B agree in their order of K.
    UNROLL for (uint step = 0; step < TILE_CHUNKS / 4 / WARPS_K; step++) {
      const uint chunk = (step * WARPS_K + warp_k) * 4 + lane % 4;
      uint4 bits[2 * MMAS_N];
  {% if format.group %}
      Factors factors[2 * MMAS_N];
  {% endif %}
      UNROLL for (int i = 0; i < 2 * MMAS_N; i++) {
        const uint row = warp_n * MMAS_N * 16 + i * 8 + lane / 4;
        bits[i] = shared[(from + weight_swizzle(row, chunk)) / 16];
  {% for each in streams[1:] %}
        factors[i].{{ each.name }} = ((local {{ factor_types[each.name] }} *)((local uchar *)shared + from + {{ each.start }} + row * {{ each.pitch }}))[chunk / {{ each.group // format.chunk }}];
  {% endfor %}
      }
      UNROLL for (int piece = 0; piece < CHUNK_PIECES; piece++) {
  {% if format.byte_float %}
        uint4 a[2 * MMAS_N];
        UNROLL for (int i = 0; i < 2 * MMAS_N; i++) a[i] = widened(piece ? bits[i].hi : bits[i].lo{{ ", factors + i" if format.group }});
  {% elif format.group %}
        uint4 a[2 * MMAS_N];
#define PAIR(each) dequantized(code_pair(bits[i], 4 * piece + each), factors + i)
        UNROLL for (int i = 0; i < 2 * MMAS_N; i++) a[i] = (uint4)(PAIR(0), PAIR(1), PAIR(2), PAIR(3));
  {% else %}
        const uint4 *a = bits;
  {% endif %}
        UNROLL for (int j = 0; j < ACCUMULATORS / 4; j++) {
          const uint4 b = shared[(vectors + vector_swizzle(lane / 4 % TILE_VECTORS, chunk * CHUNK_PIECES + piece)) / 16 + j * 64];
          UNROLL for (int i = 0; i < MMAS_N; i++) {
            const uint4 upper = a[2 * i], lower = a[2 * i + 1];
            mma(acc[i] + 4 * j, (uint4)(upper.s0, lower.s0, upper.s1, lower.s1), b.lo);
            mma(acc[i] + 4 * j, (uint4)(upper.s2, lower.s2, upper.s3, lower.s3), b.hi);
          }
        }
      }
    }
{% endif %}
    previous = from;
    from = from == (PIPELINE_DEPTH - 1) * BUFFER_BYTES ? 0 : from + BUFFER_BYTES;
  }
{% if on_wgmma %}
  PIN(acc[0], ACCUMULATORS);
{% endif %}

  barrier(CLK_LOCAL_MEM_FENCE);
  local float *sums = (local float *)shared;
  UNROLL for (int i = 0; i < MMAS_N; i++)
    UNROLL for (int e = 0; e < ACCUMULATORS; e++) {
      const uint vector = e / 4 * 8 + lane % 4 * 2 + e % 2, row = (warp_n * MMAS_N + i) * 16 + e / 2 % 2 * 8 + lane / 4;
      if (TILE_VECTORS >= 8 || vector < TILE_VECTORS) sums[(warp_k * TILE_VECTORS + vector) * ROW_PITCH + row] = acc[i][e];
    }
  barrier(CLK_LOCAL_MEM_FENCE);
#define SUM(warp, member) (*(local {{ sum_type }} *)(sums + ((warp) * TILE_VECTORS + ITEM_VECTOR) * ROW_PITCH + (member) * TILE_PAIRS + ITEM_PAIR))
  EACH_ITEM(thread, THREADS) if (ITEM_EXISTS) {
    {{ sum_type }} first = SUM(0, 0), second = SUM(0, 1);
    UNROLL for (int warp = 1; warp < WARPS_K; warp++) first += SUM(warp, 0), second += SUM(warp, 1);
{% if SPLIT_K > 1 %}
    PARTIAL(split, 0) = first, PARTIAL(split, 1) = second;
{% else %}
    epilogue(ARGUMENTS, ITEM, first, second);
{% endif %}
  }
{% if SPLIT_K > 1 and not tiling.merges %}
  if (is_last_to_arrive(counters + tile, SPLIT_K, (local int *)shared)) EACH_ITEM(thread, THREADS) if (ITEM_EXISTS) merge_item(ARGUMENTS, tile, item);
{% endif %}
}
{% if tiling.merges %}

KERNEL(merge) {
  RELEASE_SUCCESSORS;
  AWAIT_PREDECESSORS;
  const uint tile = get_global_id(0) / ITEMS, item = get_global_id(0) % ITEMS;
  if (tile < TILES && ITEM_EXISTS) merge_item(ARGUMENTS, tile, item);
}
{% endif %}
{% endblock %}
