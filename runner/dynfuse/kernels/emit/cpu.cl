{# What the kernels for CPUs have in common. #}

{# `level` is 3 for the first cache and 2 for the second. The address may lie outside any tensor. #}
{% macro prefetch(level) %}
// OpenCL's own `prefetch` is a call, and slower than none.
#ifdef HAS_CACHE_HINTS
#define PREFETCH(address) __builtin_prefetch((global const char *)(address), 0, {{ level }})
#else
#define PREFETCH(address)
#endif
{%- endmacro %}

{% macro sum_of(width=16) %}
INLINE float sum_of(float{{ width }} lanes) {
  const float4 quarter = {{ {4: "lanes", 8: "lanes.lo + lanes.hi", 16: "lanes.lo.lo + lanes.hi.lo + (lanes.lo.hi + lanes.hi.hi)"}[width] }};
  return quarter.s0 + quarter.s2 + (quarter.s1 + quarter.s3);
}
{%- endmacro %}

{% macro read(width, pointer) %}{{ "*(%s)" % pointer if width == 1 else "vload%d(0, %s)" % (width, pointer) }}{% endmacro %}

{% macro write(width, value, pointer) %}{{ "*(%s) = %s" % (pointer, value) if width == 1 else "vstore%d(%s, 0, %s)" % (width, value, pointer) }}{% endmacro %}

{# Rows `m` to `m + count` of a panel of results, whose accumulators stay in registers. #}
{% macro microkernel(count, type, totals, packed, has_totals, ahead, depth) %}
{{ type }}16 acc[{{ count }}][MICRO_VECTORS];
UNROLL for (int i = 0; i < {{ count }}; i++)
  UNROLL for (int j = 0; j < MICRO_VECTORS; j++) acc[i][j] = {{ has_totals }} ? vload16(j, {{ totals }}) : ({{ type }}16)0;
const {{ type }} *own_rows = a + m * TILE_K;
{% if packed %}
global const {{ packed }} *ahead = next_panel + min(m / MICRO_M, MICRO_VECTORS - 1) * TILE_K * 16;
{% endif %}
_Pragma("unroll 1") for (int k = 0; k < {{ depth }}; k++) {
{% if packed %}
  PREFETCH(ahead + k * 16);
{% elif ahead %}
  PREFETCH({{ ahead }});
{% endif %}
  {{ type }}16 b[MICRO_VECTORS];
  UNROLL for (int j = 0; j < MICRO_VECTORS; j++) b[j] = {{ "B(k, j)" if packed else "panel[k][j]" }};
  UNROLL for (int i = 0; i < {{ count }}; i++)
    UNROLL for (int j = 0; j < MICRO_VECTORS; j++) acc[i][j] = multiply_add(({{ type }}16)own_rows[i * TILE_K + k], b[j], acc[i][j]);
}
UNROLL for (int i = 0; i < {{ count }}; i++)
  UNROLL for (int j = 0; j < MICRO_VECTORS; j++) vstore16(acc[i][j], j, {{ totals }});
{%- endmacro %}

{# Adds the product of `rows` rows of `a` and a panel of B to `totals`, which is where row `m + i` begins.
   Unless `has_totals` holds, they start from zero. If B is read in place, `packed` is the type of its elements.
   Otherwise step `k` fetches the address `ahead`.
   A run-time M, or one from data, may leave any number of rows over. #}
{% macro microkernels(type, totals, packed, has_totals="k_tile", ahead=none, depth="TILE_K") %}
int m = 0;
for (; m + MICRO_M <= rows; m += MICRO_M) {
  {{ microkernel("MICRO_M", type, totals, packed, has_totals, ahead, depth) | indent(2) }}
}
{%- if M is string or skips_rows | default(false) %}
{%- for count in range(1, MICRO_M) %}

if (m + {{ count }} == rows) {
  {{ microkernel(count, type, totals, packed, has_totals, ahead, depth) | indent(2) }}
}
{%- endfor %}
{%- elif M % MICRO_M %}

if (m < rows) {
  {{ microkernel(M % MICRO_M, type, totals, packed, has_totals, ahead, depth) | indent(2) }}
}
{%- endif %}
{%- endmacro %}
