{# Functions that make and read 8-bit codes, as in `emit/helpers.cl`. Codes travel packed, as memory holds them. #}
{% from "emit/helpers.cl" import elements %}

{# The four lanes of a vector that make a word, as operands of `asm`. #}
{% macro operands(constraint, vector, word, width) %}{% for lane in range(4 * word, 4 * word + 4) %}"{{ constraint }}"({{ component(vector, lane, width) }}){{ ", " if not loop.last }}{% endfor %}{% endmacro %}

{% macro quantize_by_division(name, format, bits, width) %}
{% set floats, ints, words = vector_of("float", width), vector_of("int", width), vector_of("uint", width) %}
INLINE {{ bits }} {{ name }}({{ floats }} x, {{ floats }} scale, {{ ints }} zero) {
  const {{ floats }} least = convert_{{ floats }}({{ format.dtype.lowest }} - zero), most = convert_{{ floats }}({{ format.dtype.highest }} - zero);
  {{ floats }} steps = x / scale;
  steps = steps == steps ? steps : ({{ floats }})0;
  steps = steps < least ? least : steps;
  steps = steps > most ? most : steps;
  // The sum's last place is 1, so its low byte is the rounded quotient.
  return as_{{ bits }}(convert_{{ vector_of("uchar", width) }}(as_{{ words }}(steps + 0x1.8p23f) + as_{{ words }}(zero) & 0xff));
}
{% endmacro %}

{% macro reciprocal(name) %}
// x / scale is a * high + a * low, where a = x * unit. That is close enough to round to the same code as the
// quotient does. `unit` is a power of two that leaves every code's `a` below 1.
typedef struct { float unit, high, low; bool is_regular; } Reciprocal;
INLINE Reciprocal {{ name }}(float scale) {
  const float unit = as_float(0x7f000000 - clamp(as_int(scale) & 0x7f800000, 0x00800000, 0x7e800000)) * 0x1p-10f;
  const float high = 1.0f / (scale * unit), shortfall = fma(-scale * unit, high, 1.0f);
  const bool is_regular = shortfall == shortfall;
  const Reciprocal parts = {unit, high, is_regular ? fma(shortfall, shortfall, shortfall) * high : 0.0f, is_regular};
  return parts;
}
{% endmacro %}

{# `clamps` is "x" if x stands for max(x, 0), "quotient" if negative quotients need only give the code 0, or else "". #}
{% macro quantize_by_reciprocal(name, format, bits, width, reciprocal, pack, clamps, has_zero) %}
{% set floats = vector_of("float", width) %}
// NVIDIA's products clamp to [0, 1] for nothing, which also removes infinities and NaN.
INLINE {{ bits }} {{ name }}({{ floats }} x, float scale{{ ", int zero" if has_zero }}) {
  const Reciprocal parts = {{ reciprocal }}(scale);
  const float high = parts.is_regular ? parts.high : scale == 0.0f ? copysign(0x1p100f, scale) : 0.0f;
{% if clamps == "quotient" %}
  const float sign = copysign(1.0f, scale);
  const {{ floats }} a = fmin(fmax(x * (sign * parts.unit), 0.0f), 1.0f);
  const {{ floats }} steps = fma(a, ({{ floats }})(sign * high), a * (sign * parts.low));
{% else %}
  {% if clamps == "x" %}
  const {{ floats }} a = fmin(fmax(x * parts.unit, 0.0f), 1.0f);
  {% else %}
  const {{ floats }} magnitude = fmin(fmax(fabs(x) * parts.unit, 0.0f), 1.0f);
  const {{ floats }} a = as_{{ floats }}(as_uint{{ width }}(magnitude) | (as_uint{{ width }}(x) & 0x80000000));
  {% endif %}
  const {{ floats }} steps = fma(a, ({{ floats }})high, a * parts.low);
{% endif %}
  return {{ pack }}({{ "steps + 0x1.8p23f - (0x1.8p23f - zero)" if has_zero else "steps" }});
}
{% endmacro %}

{% macro divide_by_reciprocal(name, reciprocal, width) %}
{% set floats = vector_of("float", width) %}
// The low term is clamped, or an infinite one would cancel the high one.
INLINE {{ floats }} {{ name }}({{ floats }} x, float scale) {
  const Reciprocal parts = {{ reciprocal }}(fabs(scale));
  const {{ floats }} a = x * copysign(parts.unit, scale);
  const {{ floats }} steps = fma(fabs(a), ({{ floats }})copysign(parts.high, parts.low), fmin(fmax(fabs(a) * fabs(parts.low), 0.0f), 1.0f));
  return bitselect(steps, a, ({{ floats }})(-0.0f));
}
{% endmacro %}

{# Rounds to even and saturates. The assembler makes one instruction of each pack and the two conversions before it. #}
{% macro pack_integers(name, format, bits, width, has_ptx) %}
INLINE {{ bits }} {{ name }}(float{{ width }} steps) {
{% if has_ptx %}
  {% set pack = "cvt.pack.sat.%s8.s32.b32" % ("u" if format.dtype.is_unsigned else "s") %}
  uint words[{{ width // 4 }}];
  {% for word in range(width // 4) %}
  asm("{ .reg .s32 a, b, c, d; cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2; cvt.rni.s32.f32 c, %3; cvt.rni.s32.f32 d, %4; "
      "{{ pack }} c, d, c, 0; {{ pack }} %0, b, a, c; }"
      : "=r"(words[{{ word }}]) : {{ operands("f", "steps", word, width) }});
  {% endfor %}
  return ({{ bits }})({{ elements("words", width // 4) }});
{% else %}
  return as_{{ bits }}(convert_{{ "u" if format.dtype.is_unsigned }}char{{ width }}_sat(rint(steps)));
{% endif %}
}
{% endmacro %}

{# The compiler would take two or three instructions for a byte, or one slow conversion if it becomes a float. #}
{% macro unpack_integers(name, format, bits, width) %}
INLINE int{{ width }} {{ name }}({{ bits }} bits) {
  int lanes[{{ width }}];
  {% for lane in range(width) %}
  {% set selector = 0x4440 + lane % 4 if format.dtype.is_unsigned else 0x8880 + lane % 4 * 0x1111 %}
  asm("prmt.b32 %0, %1, 0, {{ "%#x" % selector }};" : "=r"(lanes[{{ lane }}]) : "r"({{ component("bits", lane // 4, width // 4) }}));
  {% endfor %}
  return (int{{ width }})({{ elements("lanes", width) }});
}
{% endmacro %}

{# The compiler would store a vector of bytes one word at a time. #}
{% macro pack_low_bytes(name, format, bits, width) %}
INLINE {{ bits }} {{ name }}(int{{ width }} lanes) {
  uint words[{{ width // 4 }}];
  {% for word in range(width // 4) %}
  asm("{ .reg .b32 a, b; prmt.b32 a, %1, %2, 0x40; prmt.b32 b, %3, %4, 0x40; prmt.b32 %0, a, b, 0x5410; }"
      : "=r"(words[{{ word }}]) : {{ operands("r", "lanes", word, width) }});
  {% endfor %}
  return ({{ bits }})({{ elements("words", width // 4) }});
}
{% endmacro %}

{% macro pack_floats(name, format, bits, width) %}
{% set convert = "cvt.rn.satfinite.%sx2.f32" % format %}
INLINE {{ bits }} {{ name }}(float{{ width }} steps) {
  uint words[{{ width // 4 }}];
  {% for word in range(width // 4) %}
  asm("{ .reg .b16 a, b; {{ convert }} a, %2, %1; {{ convert }} b, %4, %3; mov.b32 %0, {a, b}; }"
      : "=r"(words[{{ word }}]) : {{ operands("f", "steps", word, width) }});
  {% endfor %}
  return ({{ bits }})({{ elements("words", width // 4) }});
}
{% endmacro %}

{# To the bits of f16, which holds both formats. #}
{% macro unpack_floats(name, format, bits, width) %}
INLINE uint{{ width // 2 }} {{ name }}({{ bits }} bits) {
  uint pairs[{{ width // 2 }}];
  {% for word in range(width // 4) %}
  asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.rn.f16x2.{{ format }}x2 %0, a; cvt.rn.f16x2.{{ format }}x2 %1, b; }"
      : "=r"(pairs[{{ 2 * word }}]), "=r"(pairs[{{ 2 * word + 1 }}]) : "r"({{ component("bits", word, width // 4) }}));
  {% endfor %}
  return (uint{{ width // 2 }})({{ elements("pairs", width // 2) }});
}
{% endmacro %}
