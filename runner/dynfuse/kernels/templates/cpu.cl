{# What the kernels for CPUs have in common. #}

{# `level` is 3 for the first cache and 2 for the second. The address may lie outside any tensor. #}
{% macro prefetch(level) %}
// OpenCL's own `prefetch` is a call, and slower than none.
#ifdef __clang__
#define PREFETCH(address) __builtin_prefetch((global const char *)(address), 0, {{ level }})
#else
#define PREFETCH(address)
#endif
{%- endmacro %}

{% macro sum_of() %}
INLINE float sum_of(float16 lanes) {
  const float4 quarter = lanes.lo.lo + lanes.hi.lo + (lanes.lo.hi + lanes.hi.hi);
  return quarter.s0 + quarter.s2 + (quarter.s1 + quarter.s3);
}
{%- endmacro %}
