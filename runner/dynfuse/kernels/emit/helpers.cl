{# Functions that expressions may need. Each macro defines one, under the name that it is given. #}

{% macro elements(array, count) %}{% for each in range(count) %}{{ array }}[{{ each }}]{{ ", " if not loop.last }}{% endfor %}{% endmacro %}

{% macro function(name, type, operands, body) %}
INLINE {{ type }} {{ name }}({% for operand in operands %}{{ type }} {{ operand }}{{ ", " if not loop.last }}{% endfor %}) {
  {{ body | indent(2) }}
}
{% endmacro %}

{% macro conversion(name, stored, value) %}
INLINE float {{ name }}({{ stored }} bits) { return {{ value }}; }
{% endmacro %}

{% macro widening(name, bits, width, body) %}
INLINE float{{ width }} {{ name }}({{ bits }} bits) {
  {{ body | indent(2) }}
}
{% endmacro %}

{% macro lanewise(name, function, type, returns, count, width) %}
INLINE {{ returns }} {{ name }}({{ type }} a{{ ", " ~ type ~ " b" if count > 1 }}) {
  return ({{ returns }})(
  {% for lane in range(width) %}
    {{ function }}({{ component("a", lane, width) }}{{ ", " ~ component("b", lane, width) if count > 1 }}){{ ");" if loop.last else "," }}
  {% endfor %}
}
{% endmacro %}

{# Four neighbouring columns of `width` rows, which are `pitch` apart. No shuffle leaves its 16 bytes, since those that do are slow. #}
{% macro read_columns(name, type, width) %}
{% set vector = type ~ width %}
{% macro interleaved(a, b, picks) %}
({{ vector }})({% for quad in range(0, width, 4) %}{% for pick in picks %}{{ component((a, b)[pick // 4], quad + pick % 4, width) }}{{ ", " if not loop.last }}{% endfor %}{{ ", " if not loop.last }}{% endfor %})
{%- endmacro %}
INLINE void {{ name }}(const {{ type }} *first, int pitch, {{ vector }} columns[4]) {
  {{ vector }} rows[4], pairs[4];
  UNROLL for (int i = 0; i < 4; i++)
    rows[i] = ({{ vector }})({% for quad in range(0, width, 4) %}vload4(0, first + (i + {{ quad }}) * pitch){{ ", " if not loop.last }}{% endfor %});
  UNROLL for (int i = 0; i < 2; i++) {
    const {{ vector }} a = rows[2 * i], b = rows[2 * i + 1];
    pairs[i] = {{ interleaved("a", "b", (0, 4, 1, 5)) }};
    pairs[i + 2] = {{ interleaved("a", "b", (2, 6, 3, 7)) }};
  }
  UNROLL for (int i = 0; i < 2; i++) {
    const {{ vector }} a = pairs[2 * i], b = pairs[2 * i + 1];
    columns[2 * i] = {{ interleaved("a", "b", (0, 1, 4, 5)) }};
    columns[2 * i + 1] = {{ interleaved("a", "b", (2, 3, 6, 7)) }};
  }
}
{% endmacro %}

{# Stores up to four `columns` of `count` rows. A vector runs down a column, and the last one overlaps its neighbour. #}
{% macro store_columns(name, type, width, read, store, store_one, indices) %}
{% set own = indices | join(", ") %}
INLINE void {{ name }}(TENSORS, {% for index in indices %}index_t {{ index }}, {% endfor %}index_t first, int count, index_t column, int columns, const {{ type }} *rows, int pitch) {
  if (count < {{ width }}) {
    _Pragma("unroll 1") for (int j = 0; j < columns; j++)
      _Pragma("unroll 1") for (int i = 0; i < count; i++) {{ store_one }}(ARGUMENTS, {{ own }}, first + i, column + j, rows[i * pitch + j]);
    return;
  }
  _Pragma("unroll 1") for (int start = 0; start < count; start += {{ width }}) {
    const int i = min(start, count - {{ width }});
    {{ type }}{{ width }} vectors[4];
    {{ read }}(rows + i * pitch, pitch, vectors);
    _Pragma("unroll 1") for (int j = 0; j < columns; j++) {{ store }}(ARGUMENTS, {{ own }}, first + i, column + j, vectors[j]);
  }
}
{% endmacro %}

{% macro stream(name, type, width) %}
// A non-temporal store spares the reading of its line. The caller's array need not be aligned for it.
INLINE void {{ name }}({{ type }}{{ width }} value, global {{ type }} *place) {
#ifdef HAS_CACHE_HINTS
  if ((size_t)place % sizeof(value) == 0) __builtin_nontemporal_store(value, (global {{ type }}{{ width }} *)place);
  else
#endif
  vstore{{ width }}(value, 0, place);
}
{% endmacro %}

{# Each lane of `a` and `b` is two shorts, and each lane of the result is the sum of their two products. #}
{% macro multiply_pairs(name, width) %}
{% set feature, suffix = {4: ("SSE2", 128), 8: ("AVX2", 256), 16: ("AVX512BW", 512)}[width] %}
// Intel's compiler finds x86's instruction for this, and others must be told.
INLINE int{{ width }} {{ name }}(int{{ width }} a, int{{ width }} b) {
{% if width == 16 %}
  // OpenCL has no vectors this long, but every runtime for such a CPU is a clang.
  typedef short short32 __attribute__((ext_vector_type(32)));
  typedef int int32 __attribute__((ext_vector_type(32)));
#define as_short32(x) __builtin_astype(x, short32)
#define convert_int32(x) __builtin_convertvector(x, int32)
{% endif %}
#if defined(__clang__) && defined(__{{ feature }}__)
  return __builtin_ia32_pmaddwd{{ suffix }}(as_short{{ 2 * width }}(a), as_short{{ 2 * width }}(b));
{% if width == 4 %}
#elif defined(__ARM_NEON)
  // Arm's instruction multiplies and adds single shorts, so the pairs are parted first.
  return convert_int4(as_short8(a).even) * convert_int4(as_short8(b).even) + convert_int4(as_short8(a).odd) * convert_int4(as_short8(b).odd);
{% endif %}
#else
  const int{{ 2 * width }} terms = convert_int{{ 2 * width }}(as_short{{ 2 * width }}(a)) * convert_int{{ 2 * width }}(as_short{{ 2 * width }}(b));
  return terms.even + terms.odd;
#endif
}
{% endmacro %}

{# Of `width` words of two shorts, as many `lanes` at a time as a register has. With VNNI, a compiler may fuse the addition. #}
{% macro multiply_add_pairs(name, multiply, width, lanes) %}
{% set parts = {1: [""], 2: [".lo", ".hi"], 4: [".lo.lo", ".lo.hi", ".hi.lo", ".hi.hi"]}[width // lanes] %}
INLINE int{{ width }} {{ name }}(int{{ width }} a, int{{ width }} b, int{{ width }} c) {
  return as_int{{ width }}(as_uint{{ width }}(c) + as_uint{{ width }}((int{{ width }})({% for part in parts %}{{ multiply }}(a{{ part }}, b{{ part }}){{ ", " if not loop.last }}{% endfor %})));
}
{% endmacro %}

{# 16 pairs of bytes as pairs of shorts. PoCL's own conversion would take each vector apart. #}
{% macro widen_pairs(name, type) %}
INLINE int16 {{ name }}(uint8 bytes) {
#ifdef __clang__
  return (int16)(as_int8(__builtin_convertvector(as_{{ type }}16(bytes.lo), short16)), as_int8(__builtin_convertvector(as_{{ type }}16(bytes.hi), short16)));
#else
  return (int16)(as_int8(convert_short16(as_{{ type }}16(bytes.lo))), as_int8(convert_short16(as_{{ type }}16(bytes.hi))));
#endif
}
{% endmacro %}

{# `c` plus the dot product of two words of four bytes. `signs` has an "s" or a "u" for each of them. #}
{% macro multiply_add_quads(name, signs, how) %}
{% if how == "extension" %}
{% set function, result = "dot_4x8packed_%s_%s" % (signs, "uint" if signs == "uu" else "int"), "uint" if signs == "uu" else "int" %}
// Compilers declare it themselves only for later versions of OpenCL C.
__attribute__((overloadable)) {{ result }} {{ function }}(uint, uint);
{% endif %}
INLINE int {{ name }}(int a, int b, int c) {
{% if how == "ptx" %}
  asm("dp4a.{{ signs[0] }}32.{{ signs[1] }}32 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
{% elif how == "extension" %}
  return as_int(as_uint(c) + as_uint({{ function }}(as_uint(a), as_uint(b))));
{% else %}
  const int4 terms = convert_int4(as_{{ signs[0] | replace("s", "") }}char4(a)) * convert_int4(as_{{ signs[1] | replace("s", "") }}char4(b));
  return as_int(as_uint(c) + as_uint(terms.s0) + as_uint(terms.s1) + as_uint(terms.s2) + as_uint(terms.s3));
{% endif %}
}
{% endmacro %}

{% macro whole_words(name, count) %}
// If NVIDIA's compiler sees that words were made of single bytes, it stores each word by itself.
INLINE uint{{ count }} {{ name }}(uint{{ count }} words) {
  uint each[{{ count }}];
  vstore{{ count }}(words, 0, each);
  UNROLL for (int word = 0; word < {{ count }}; word++) asm("" : "+r"(each[word]));
  return vload{{ count }}(0, each);
}
{% endmacro %}

{% macro prefetch_line(name) %}
INLINE void {{ name }}(global const void *place) {
#ifdef HAS_CACHE_HINTS
  __builtin_prefetch((global const char *)place, 0, 2);
#endif
}
{% endmacro %}

{% macro prefetch_pages(name) %}
// A core reads several pages at once faster than one. So the lines of these 8 pages fetch the next 8 in turns.
INLINE void {{ name }}(global const void *place) {
#ifdef HAS_CACHE_HINTS
  const size_t within = (size_t)place % (8 * 4096), line = within / 64;
  __builtin_prefetch((global const char *)place - within + (8 + line % 8) * 4096 + line / 8 * 64, 0, 2);
#endif
}
{% endmacro %}

{% macro fold(name, function, type, half) %}
INLINE {{ vector_of(type, half) }} {{ name }}({{ type }}{{ 2 * half }} lanes) { return {{ function }}(lanes.lo, lanes.hi); }
{% endmacro %}

{% macro gather(name, type, width, index_type) %}
// Not inlined: a branch for every lane of every load is what makes a CPU's compiler slow.
__attribute__((noinline)) {{ type }}{{ width }} {{ name }}(global const {{ type }} *tensor, {{ index_type }}{{ width }} offsets, int{{ width }} mask) {
  if (!any(mask)) return 0;
  return ({{ type }}{{ width }})(
  {% for lane in range(width) %}
    {{ component("mask", lane, width) }} ? tensor[{{ component("offsets", lane, width) }}] : ({{ type }})0{{ ");" if loop.last else "," }}
  {% endfor %}
}
{% endmacro %}

{% macro instruction(name, text, count) %}
INLINE float {{ name }}(float a{{ ", float b" if count > 1 }}) {
  float result;
  asm("{{ text }} %0, %1{{ ", %2" if count > 1 }};" : "=f"(result) : "f"(a){{ ', "f"(b)' if count > 1 }});
  return result;
}
{% endmacro %}

{% macro widen_f16_fp16_extension(name, dtype, bits, width) %}
INLINE {{ vector_of("float", width) }} {{ name }}({{ bits }} bits) {
  return convert_{{ vector_of("float", width) }}(as_{{ vector_of("half", width) }}(bits));
}
{% endmacro %}

{% macro narrow_f16_fp16_extension(name, dtype, bits, width) %}
INLINE {{ bits }} {{ name }}({{ vector_of("float", width) }} value) {
  return as_{{ bits }}(convert_{{ vector_of("half", width) }}_rte(value));
}
{% endmacro %}

{% macro narrow_f16_cast(name, dtype, bits, width) %}
INLINE ushort {{ name }}(float value) { return as_ushort((half)value); }
{% endmacro %}

{% macro widen_f16_bit_arithmetic(name, dtype, bits, width) %}
{% set floats, words = vector_of("float", width), vector_of("uint", width) %}
// The exponent's bias goes from 15 to 127, and that of an infinity or NaN to all ones.
INLINE {{ floats }} {{ name }}({{ bits }} bits) {
  const {{ words }} whole = convert_{{ words }}(as_{{ vector_of("ushort", width) }}(bits)), magnitude = whole & 0x7fff;
  const {{ words }} normal = (magnitude << 13) + (magnitude < 0x7c00 ? ({{ words }})(112 << 23) : ({{ words }})(224 << 23));
  const {{ words }} subnormal = as_{{ words }}(as_{{ floats }}(normal + (1 << 23)) - 0x1p-14f);
  return as_{{ floats }}((magnitude < 0x400 ? subnormal : normal) | (whole & 0x8000) << 16);
}
{% endmacro %}

{% macro narrow_f16_bit_arithmetic(name, dtype, bits, width) %}
{% set floats, words = vector_of("float", width), vector_of("uint", width) %}
// Rounds to nearest even. Adding 0.5 does that for a subnormal, whose last place is then the sum's.
INLINE {{ bits }} {{ name }}({{ floats }} value) {
  const {{ words }} whole = as_{{ words }}(value), magnitude = whole & 0x7fffffff;
  const {{ words }} normal = min((magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13, 0x7c00u);
  const {{ words }} subnormal = as_{{ words }}(as_{{ floats }}(magnitude) + 0.5f) - as_uint(0.5f);
  const {{ words }} rounded = magnitude > 0x7f800000 ? ({{ words }})0x7e00 : magnitude < 113 << 23 ? subnormal : normal;
  return as_{{ bits }}(convert_{{ vector_of("ushort", width) }}(rounded | (whole >> 16 & 0x8000)));
}
{% endmacro %}

{% macro widen_f16_ptx(name, dtype, bits, width) %}
INLINE {{ vector_of("float", width) }} {{ name }}({{ bits }} bits) {
  const {{ vector_of("ushort", width) }} halves = as_{{ vector_of("ushort", width) }}(bits);
  float lanes[{{ width }}];
  {% for lane in range(width) %}
  asm("cvt.f32.f16 %0, %1;" : "=f"(lanes[{{ lane }}]) : "h"({{ component("halves", lane, width) }}));
  {% endfor %}
  return ({{ vector_of("float", width) }})({{ elements("lanes", width) }});
}
{% endmacro %}

{% macro narrow_f16_ptx(name, dtype, bits, width) %}
INLINE {{ bits }} {{ name }}({{ vector_of("float", width) }} value) {
  ushort lanes[{{ width }}];
  {% for lane in range(width) %}
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(lanes[{{ lane }}]) : "f"({{ component("value", lane, width) }}));
  {% endfor %}
  return as_{{ bits }}(({{ vector_of("ushort", width) }})({{ elements("lanes", width) }}));
}
{% endmacro %}

{% macro widen_bf16(name, dtype, bits, width) %}
INLINE {{ vector_of("float", width) }} {{ name }}({{ bits }} bits) {
  return as_{{ vector_of("float", width) }}(convert_{{ vector_of("uint", width) }}(as_{{ vector_of("ushort", width) }}(bits)) << 16);
}
{% endmacro %}

{% macro narrow_bf16(name, dtype, bits, width) %}
{% set words = vector_of("uint", width) %}
INLINE {{ bits }} {{ name }}({{ vector_of("float", width) }} value) {
  const {{ words }} word = as_{{ words }}(value);
  const {{ words }} rounded = (word + 0x7fff + (word >> 16 & 1)) >> 16;
  return as_{{ bits }}(convert_{{ vector_of("ushort", width) }}(value == value ? rounded : ({{ words }})0x7fc0));
}
{% endmacro %}

{% macro widen_pairs_ptx(name, dtype, bits, width) %}
INLINE float{{ width }} {{ name }}({{ bits }} bits) {
  float low[{{ width // 2 }}], high[{{ width // 2 }}];
  {% for pair in range(width // 2) %}
  {% set word = component("bits", pair, width // 2) %}
  {% if dtype == "bf16" %}
  low[{{ pair }}] = as_float({{ word }} << 16), high[{{ pair }}] = as_float({{ word }} & 0xffff0000);
  {% else %}
  asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
      : "=f"(low[{{ pair }}]), "=f"(high[{{ pair }}]) : "r"({{ word }}));
  {% endif %}
  {% endfor %}
  return (float{{ width }})({% for pair in range(width // 2) %}low[{{ pair }}], high[{{ pair }}]{{ ", " if not loop.last }}{% endfor %});
}
{% endmacro %}

{% macro narrow_pairs_ptx(name, dtype, bits, width) %}
INLINE {{ bits }} {{ name }}(float{{ width }} value) {
  uint pairs[{{ width // 2 }}];
  {% for pair in range(width // 2) %}
  asm("cvt.rn.{{ dtype }}x2.f32 %0, %1, %2;" : "=r"(pairs[{{ pair }}]) : "f"({{ component("value", 2 * pair + 1, width) }}), "f"({{ component("value", 2 * pair, width) }}));
  {% endfor %}
  return ({{ bits }})({{ elements("pairs", width // 2) }});
}
{% endmacro %}

{% macro round_to_odd(name) %}
// Keeps an inexact result off the ties of f16 and bf16, so rounding twice equals rounding once.
INLINE float {{ name }}(double value) {
  const float nearest = (float)value;
  const uint truncated = as_uint(nearest) - (fabs((double)nearest) > fabs(value));
  return as_float(truncated | ((double)nearest != value));
}
{% endmacro %}

{% macro polynomial_exp2(name, width) %}
{% set floats, ints = vector_of("float", width), vector_of("int", width) %}
// 2^(whole - 1) * 2^(fraction + 1): an exponent field, which so stays finite up to 2^128, and a polynomial.
INLINE {{ floats }} {{ name }}({{ floats }} x) {
  x = x < -126.0f ? ({{ floats }})(-126.0f) : x;
  x = x > 129.0f ? ({{ floats }})129.0f : x;
  const {{ floats }} shifted = x + 12583038.0f;  // 1.5 * 2^23 + 126: the low bits become the biased exponent
  const {{ floats }} fraction = x - (shifted - 12583038.0f);
  {{ floats }} power = 3.0706724e-4f;
  {% for coefficient in ("2.6797748e-3f", "1.92368746e-2f", "1.11006648e-1f", "4.8045296e-1f", "1.38629436f", "2.0f") %}
  power = fma(power, fraction, ({{ floats }}){{ coefficient }});
  {% endfor %}
  return power * as_{{ floats }}(as_u{{ ints }}(shifted) << 23);
}
{% endmacro %}

{% macro polynomial_log2(name, width) %}
{% set floats, ints = vector_of("float", width), vector_of("int", width) %}
// x is 2^whole * (1 + fraction), where the second factor is between the roots of 1/2 and of 2.
INLINE {{ floats }} {{ name }}({{ floats }} x) {
  const {{ ints }} bits = as_{{ ints }}(x < FLT_MIN ? x * 0x1p23f : x), whole = (bits - as_int(M_SQRT1_2_F)) >> 23;
  const {{ floats }} fraction = as_{{ floats }}(bits - (whole << 23)) - 1.0f;
  {{ floats }} slope = -0.14599155f;
  {% for coefficient in (0.23674792, -0.24992411, 0.28672713, -0.36010376, 0.48093846, -0.72135663, 1.4426948) %}
  slope = fma(slope, fraction, ({{ floats }})({{ coefficient }}f));
  {% endfor %}
  const {{ floats }} result = fma(slope, fraction, convert_{{ floats }}(x < FLT_MIN ? whole - 23 : whole));
  return x > 0.0f ? (x < INFINITY ? result : x) : x == 0.0f ? ({{ floats }})(-INFINITY) : ({{ floats }})NAN;
}
{% endmacro %}

{% macro divide_by_scalar(name, width) %}
// 1 / b is high + low to 40 bits. `high` falls short, so that the two have one sign and infinities don't cancel.
INLINE float{{ width }} {{ name }}(float{{ width }} a, float b) {
  const float scale = fabs(b) < 0x1p-64f ? 0x1p64f : fabs(b) > 0x1p64f ? 0x1p-64f : 1.0f;
  a *= scale, b *= scale;
  const float high = 0x1.ffffep-1f / b, shortfall = fma(-b, high, 1.0f);
  const float low = shortfall == shortfall ? high * shortfall : high;
  return fma(a, (float{{ width }})high, a * low);
}
{% endmacro %}

{% macro float_mod(name, type) %}
INLINE {{ type }} {{ name }}({{ type }} a, {{ type }} b) {
  const {{ type }} rest = fmod(a, b);
  return rest == 0 ? copysign(rest, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}
{% endmacro %}

{% macro float_floor_div(name, type) %}
// Through the exact remainder, as NumPy does: floor(a / b) is one too high when the quotient rounds up.
INLINE {{ type }} {{ name }}({{ type }} a, {{ type }} b) {
  const {{ type }} rest = fmod(a, b);
  const {{ type }} quotient = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0));
  const {{ type }} whole = floor(quotient);
  return b == 0 ? a / b : quotient == 0 ? copysign(whole, a / b) : whole + (quotient - whole > 0.5f);
}
{% endmacro %}

{% macro integer_floor_div(name, type, bits) %}
INLINE {{ type }} {{ name }}({{ type }} a, {{ type }} b) {
  if (b == 0) return 0;
  {% if type.startswith("u") %}
  return a / b;
  {% else %}
  if (b == -1) return as_{{ type }}(-as_u{{ type }}(a));  // dividing the least integer would trap
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
  {% endif %}
}
{% endmacro %}

{% macro integer_mod(name, type, bits) %}
INLINE {{ type }} {{ name }}({{ type }} a, {{ type }} b) {
  {% if type.startswith("u") %}
  return b == 0 ? 0 : a % b;
  {% else %}
  const {{ type }} rest = b == 0 || b == -1 ? 0 : a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
  {% endif %}
}
{% endmacro %}

{% macro integer_pow(name, type, bits) %}
{% set unsigned = "u" ~ type.removeprefix("u") %}
INLINE {{ type }} {{ name }}({{ type }} a, {{ type }} b) {
  {% if type != unsigned %}
  if (b < 0) return a == 1 || a == -1 ? (b & 1 ? a : 1) : 0;
  {% endif %}
  {{ unsigned }} result = 1;
  for ({{ unsigned }} square = a; b; b >>= 1, square *= square)
    if (b & 1) result *= square;
  return as_{{ type }}(result);
}
{% endmacro %}

{% macro low_bits(name) %}
INLINE uint {{ name }}(index_t count, index_t most) { return (1u << clamp(count, (index_t)0, most)) - 1; }
{% endmacro %}

{% macro integer_shift_left(name, type, bits) %}
{% set unsigned = "u" ~ type.removeprefix("u") %}
INLINE {{ type }} {{ name }}({{ type }} a, {{ type }} b) {
  return as_{{ unsigned }}(b) < {{ bits }} ? as_{{ type }}(as_{{ unsigned }}(a) << b) : 0;
}
{% endmacro %}

{% macro integer_shift_right(name, type, bits) %}
INLINE {{ type }} {{ name }}({{ type }} a, {{ type }} b) {
  return as_u{{ type.removeprefix("u") }}(b) < {{ bits }} ? a >> b : a >> {{ bits - 1 }} >> 1;
}
{% endmacro %}
