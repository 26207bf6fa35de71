{# Eight lanes go along a pair of rows, 16 bytes each at a step, so a warp takes 4 pairs. WARPS_K warps share them:

                 warp 0          warp 1                 warp 0
       pair 0  │ lanes 0-7     │ lanes 0-7     │ ...  │ lanes 0-7     │ ...   ──▶ K
       pair 1  │ lanes 8-15    │ lanes 8-15    │      │ lanes 8-15    │
       ...
               └──────────────── step 0 ──────────────┴── step 1 ...

   Each lane sums its own chunks, and the sums meet in local memory at the end. The weights don't depend on the kernel
   before, so the first are on their way while that one is still running. #}
{% extends "emit/base.cl" %}
{% import "emit/ptx.cl" as ptx with context %}
{% import "skinny/common.cl" as skinny with context %}
{# A pointer that is `restrict` would let a load move ahead of AWAIT_PREDECESSORS. #}
{% set loads_may_move = false %}

{% block instructions %}
{% if target.has_tensor_cores %}
{{ ptx.shuffle() }}
{% endif %}
{% if on_tensor_cores %}
{{ ptx.mma(dtype) }}
{{ ptx.subtract_pairs(dtype) if format.group }}
{% endif %}
{{ ptx.streaming() }}
{% endblock %}

{% macro across_group(level) %}
{% if target.has_tensor_cores %}
UNROLL for (int distance = 16; distance; distance /= 2) total = combine{{ level }}(total, shuffle_xor(total, distance));
if (lane == 0) warp_totals[row][{{ level }}][warp] = total;
{% else %}
sums[thread].x = total;
barrier(CLK_LOCAL_MEM_FENCE);
if (lane == 0) {
  for (int other = 1; other < 32; other++) total = combine{{ level }}(total, sums[thread + other].x);
  warp_totals[row][{{ level }}][warp] = total;
}
{% endif %}
barrier(CLK_LOCAL_MEM_FENCE);
total = warp_totals[row][{{ level }}][0];
UNROLL for (int other = 1; other < THREADS / 32; other++) total = combine{{ level }}(total, warp_totals[row][{{ level }}][other]);
{% endmacro %}

{% macro held_factor(name) %}chunks.{{ name }}s[member]{% endmacro %}

{% block kernels %}
{% set summing_lanes = 1 if target.has_tensor_cores else LANES_K %}
#define EACH_MEMBER UNROLL for (int member = 0; member < 2; member++)
#define SUMS_PER_RESULT (WARPS_K * {{ summing_lanes }})
// Neighbouring chunks' pieces lie side by side, in different banks. After them all comes a piece of zeros.
#define PLACE(row, chunk, piece) (((row) * CHUNK_PIECES + (piece)) * CHUNKS + (chunk))
#define ZEROS (VECTORS * PIECES)

typedef struct { uint4 bits[2];{% for name, type in factor_types.items() %} {{ type }} {{ name }}s[2];{% endfor %} } Chunks;

// Found once, since data may choose them.
typedef struct { global const uint4 *bits[2];{% for name, type in factor_types.items() %} global const {{ type }} *{{ name }}s[2];{% endfor %} } Rows;

INLINE void find_rows(TENSORS, index_t pair, Rows *rows) {
  EACH_MEMBER {
    rows->bits[member] = (global const uint4 *)find_weights(ARGUMENTS, pair, member);
{% for name in format.factors %}
    rows->{{ name }}s[member] = find_{{ name }}s(ARGUMENTS, pair, member);
{% endfor %}
  }
}

{# Oclgrind cannot run the inlined code of a function that returns this struct. #}
// Past the end of the rows, zeros.
INLINE void fetch(const Rows *rows, uint chunk, Chunks *chunks) {
  const bool exists = chunk < CHUNKS;
  EACH_MEMBER {
    chunks->bits[member] = exists ? load_once(rows->bits[member] + chunk) : (uint4)0;
{% for name, factor in format.factors.items() %}
    chunks->{{ name }}s[member] = exists ? rows->{{ name }}s[member][chunk / {{ factor.group // format.chunk }}] : 0;
{% endfor %}
  }
}

INLINE uint word_at(uint4 bits, int word) { return word == 0 ? bits.s0 : word == 1 ? bits.s1 : word == 2 ? bits.s2 : bits.s3; }

{% if on_tensor_cores %}
{% set magic = "0x64006400" if dtype == "f16" else "0x43004300" %}
{% if format.group %}
// In these two numbers the last bit is worth 1, so an integer can be put there and the number subtracted.
#define MAGIC {{ magic }}u
{% endif %}
// A piece of a chunk as 16-bit floats{{ ", in an order that the vectors follow" if format.group }}.
INLINE uint4 widened(uint4 bits, int piece) {
{% if format.bits == 4 %}
#define PAIR(shift) subtract_pairs((word_at(bits, piece) >> (shift) & 0x000f000f) ^ (MAGIC | 0x00080008), MAGIC | 0x00080008)
  return (uint4)(PAIR(0), PAIR(4), PAIR(8), PAIR(12));
{% elif format.bits == 8 %}
#define PAIR(word) subtract_pairs(((word) & 0x007f007f) | MAGIC, ((word) & 0x00800080) | MAGIC)
  const uint low = word_at(bits, 2 * piece), high = word_at(bits, 2 * piece + 1);
  return (uint4)(PAIR(low), PAIR(low >> 8), PAIR(high), PAIR(high >> 8));
{% else %}
  return bits;
{% endif %}
}
{% else %}
INLINE float{{ width }} widened(uint4 bits, int piece) {
{% if format.bits == 4 and width == 8 %}
  return convert_float8(as_int8((uint8)word_at(bits, piece) << {{ skinny.nibble_shifts(8) }}) >> 28);
{% elif format.bits == 4 %}
  return convert_float4(as_int4((uint4)(word_at(bits, piece / 2) >> piece % 2 * 16) << {{ skinny.nibble_shifts(4) }}) >> 28);
{% elif format.byte_float %}
  return widen_byte_floats({{ "word_at(bits, piece)" if width == 4 else "piece ? bits.hi : bits.lo" }});
{% elif format.bits * width == 32 %}
  return convert_float4(as_char4(word_at(bits, piece)));
{% elif format.bits == 8 %}
  return convert_float8(as_char8(piece ? bits.hi : bits.lo));
{% elif format.bits == 16 %}
  return {{ widen_weights }}({{ "bits" if width == 8 else "piece ? bits.hi : bits.lo" }});
{% else %}
  return as_float4(bits);
{% endif %}
}
{% endif %}

KERNEL(run) {
  local uint4 vectors[ZEROS + 1];
  local float2 sums[VECTORS * THREADS];
{% if format.has_addend %}
  // A chunk's weights share an addend, which is multiplied by the sum of their inputs.
  local float piece_sums[VECTORS * PIECES] __attribute__((aligned(16)));
{% endif %}
{% if identities %}
  local float warp_totals[VECTORS][{{ identities | length }}][THREADS / 32];
{% endif %}
{% if target.emulated %}
  DECLARE_EXCHANGE;
{% endif %}
  const uint thread = get_local_id(0), lane = thread % 32, warp = thread / 32;
  const uint own_pair = warp / WARPS_K * (32 / LANES_K) + lane / LANES_K, first_chunk = warp % WARPS_K * LANES_K + lane % LANES_K;
  const index_t first_pair = {{ own_group }} * GROUP_PAIRS, pair = first_pair + own_pair;
#define CHUNK(step) (first_chunk + (step) * WARPS_K * LANES_K)
#define EACH_RESULT for (uint result = thread; result < {{ real_vectors }} * GROUP_PAIRS; result += THREADS)

  RELEASE_SUCCESSORS;
{% if not is_early %}
  AWAIT_PREDECESSORS;
{{ skinny.skip_unneeded() -}}
{% endif %}
  Rows rows;
  find_rows(ARGUMENTS, pair, &rows);
  Chunks held[PIPELINE_DEPTH];
  UNROLL for (int step = 0; step < PIPELINE_DEPTH; step++) fetch(&rows, CHUNK(step), &held[step]);
{% if target.has_ptx %}
  for (index_t piece = thread; piece < PIECES; piece += THREADS) touch_constants(ARGUMENTS, 0, piece);
{% endif %}
{% if is_early %}
  AWAIT_PREDECESSORS;
{% endif %}
{% if target.has_ptx %}
  EACH_RESULT touch_epilogue(ARGUMENTS, result / GROUP_PAIRS, first_pair + result % GROUP_PAIRS);
{% endif %}

  for (index_t row = 0; row < {{ real_vectors }}; row++) {
    {{ skinny.reductions("thread", across_group) | trim | indent(4) }}
    UNROLL for (index_t first = 0; first < PIECES; first += THREADS) {
      const index_t piece = min(first + (index_t)thread, (index_t)PIECES - 1);
      const float{{ width }} values = load_vector(ARGUMENTS, row, piece, totals){{ {4: ".s04152637", 8: ".s02134657"}.get(format.bits, "") if on_tensor_cores }};
      if (first + thread < PIECES) vectors[PLACE(row, (uint)piece / CHUNK_PIECES, (uint)piece % CHUNK_PIECES)] = {{ narrow }}(values);
{% if format.has_addend %}
      const float{{ width }} rounded = {{ widen_vector }}({{ narrow }}(values));
      if (first + thread < PIECES) piece_sums[row * PIECES + piece] = {% for each in range(width) %}{{ " + " if each }}rounded.s{{ each }}{% endfor %};
{% endif %}
    }
  }
  if (thread == 0) vectors[ZEROS] = 0;
  barrier(CLK_LOCAL_MEM_FENCE);

  float2 own[VECTORS];
  UNROLL for (int row = 0; row < VECTORS; row++) own[row] = 0;
  _Pragma("unroll 1") for (int first = 0; first < STEPS; first += PIPELINE_DEPTH) {
    UNROLL for (int slot = 0; slot < PIPELINE_DEPTH; slot++) {
      if (STEPS % PIPELINE_DEPTH && first + slot >= STEPS) break;
      const uint chunk = CHUNK(first + slot);
      const Chunks chunks = held[slot];
      if (STEPS > PIPELINE_DEPTH) fetch(&rows, CHUNK(first + slot + PIPELINE_DEPTH), &held[slot]);
{% if format.group %}
      const float2 scales = (float2)(widen_scale(chunks.scales[0]), widen_scale(chunks.scales[1]));
{% endif %}
{% if format.has_addend %}
      float addends[2];
      EACH_MEMBER addends[member] = {{ skinny.addend(held_factor) }};
      UNROLL for (int row = 0; row < VECTORS; row++){{ if_real }} {
        local const float *terms = piece_sums + row * PIECES + min(chunk, CHUNKS - 1u) * CHUNK_PIECES;
        float inputs = terms[0];
        UNROLL for (int piece = 1; piece < CHUNK_PIECES; piece++) inputs += terms[piece];
        own[row] = fma((float2)inputs, (float2)(addends[0], addends[1]), own[row]);
      }
{% endif %}
{% if on_tensor_cores %}
      // The weights are A, with a row for each quad. Lane 4n + c holds column n of B: even columns for the first quad
      // along a pair, and odd ones for the second.
  {% if format.group %}
      // Each lane has its own scale, so B is block-diagonal: the two columns that a lane receives have only its chunk.
  {% endif %}
      const bool is_supplied = chunk < CHUNKS{{ " && lane / 8 == lane % 4" if format.group }};
      UNROLL for (int row = 0; row < VECTORS; row++){{ if_real }} {
        float dots[4] = {0, 0, 0, 0};
        UNROLL for (int piece = 0; piece < CHUNK_PIECES; piece++) {
          const uint4 upper = widened(chunks.bits[0], piece), lower = widened(chunks.bits[1], piece);
          const uint4 b = vectors[is_supplied ? PLACE(row, chunk, piece) : ZEROS];
          mma(dots, (uint4)(upper.s0, lower.s0, upper.s1, lower.s1), b.lo);
          mma(dots, (uint4)(upper.s2, lower.s2, upper.s3, lower.s3), b.hi);
        }
        const float2 dot = lane / 4 % 2 ? (float2)(dots[1], dots[3]) : (float2)(dots[0], dots[2]);
        own[row] = {{ "fma(dot, scales, own[row])" if format.group else "own[row] + dot" }};
      }
{% else %}
      UNROLL for (int row = 0; row < VECTORS; row++){{ if_real }} {
        float dots[2] = {0, 0};
        UNROLL for (int piece = 0; piece < CHUNK_PIECES; piece++) {
          const float{{ width }} values = {{ widen_vector }}(vectors[chunk < CHUNKS ? PLACE(row, chunk, piece) : ZEROS]);
          EACH_MEMBER {
            const float{{ width }} weights = widened(chunks.bits[member], piece);
  {% for each in range(width) %}
            dots[member] = fma(weights.s{{ each }}, values.s{{ each }}, dots[member]);
  {% endfor %}
          }
        }
        const float2 dot = (float2)(dots[0], dots[1]);
        own[row] = {{ "fma(dot, scales, own[row])" if format.group else "own[row] + dot" }};
      }
{% endif %}
    }
  }

{% if target.has_tensor_cores %}
  {# Without scales, `mma` has added up each quad. #}
  UNROLL for (int row = 0; row < VECTORS; row++)
    UNROLL for (int distance = {{ 4 if on_tensor_cores and not format.group else 1 }}; distance < LANES_K; distance *= 2)
      own[row] += (float2)(shuffle_xor(own[row].x, distance), shuffle_xor(own[row].y, distance));
{% endif %}
  if (lane % LANES_K < {{ summing_lanes }}) UNROLL for (int row = 0; row < VECTORS; row++)
    sums[((warp % WARPS_K * {{ summing_lanes }} + lane % LANES_K) * VECTORS + row) * GROUP_PAIRS + own_pair] = own[row];
  barrier(CLK_LOCAL_MEM_FENCE);
  EACH_RESULT {
    float2 total = sums[result];
    UNROLL for (int other = 1; other < SUMS_PER_RESULT; other++) total += sums[other * VECTORS * GROUP_PAIRS + result];
{% if format.has_addend or format.group and dtype != "f16" %}
    // A sum of codes times large inputs may overflow before it is scaled. Such a result is redone with the scaled weights.
    if (!(fabs(total.x + total.y) < INFINITY)) {
      float redone[2] = {0, 0};
      _Pragma("unroll 1") for (uint chunk = 0; chunk < CHUNKS; chunk++) {
        Chunks chunks;
        find_rows(ARGUMENTS, first_pair + result % GROUP_PAIRS, &rows);
        fetch(&rows, chunk, &chunks);
        _Pragma("unroll 1") for (int piece = 0; piece < CHUNK_PIECES; piece++) EACH_MEMBER {
          const float{{ width }} weights = {{ widen_vector if on_tensor_cores }}(widened(chunks.bits[member], piece)) * widen_scale(chunks.scales[member]){{ " + (%s)" % skinny.addend(held_factor) if format.has_addend }};
          const float{{ width }} terms = weights * {{ widen_vector }}(vectors[PLACE(result / GROUP_PAIRS, chunk, piece)]);
          redone[member] += {% for each in range(width) %}{{ " + " if each }}terms.s{{ each }}{% endfor %};
        }
      }
      total = (float2)(redone[0], redone[1]);
    }
{% endif %}
    epilogue(ARGUMENTS, result / GROUP_PAIRS, first_pair + result % GROUP_PAIRS, total.x, total.y);
  }
}
{% endblock %}
