{# What the skinny products on GPUs and CPUs have in common. #}

{# The totals of a norm, or the like, for vector `row`. `across` combines a work-group's work-items, if it has several. #}
{% macro reductions(first, across=none, step=none) %}
float totals[{{ identities | length or 1 }}];
{% for identity in identities %}
{% set level = loop.index0 %}
{
  float{{ width }} lanes = {{ identity }};
  {% if step %}
  _Pragma("unroll 8") for (index_t start = 0; start < PIECES; start += {{ step }}) {
    const index_t piece = start + {{ first }};
    if (PIECES % {{ step }} == 0 || piece < PIECES) lanes = combine{{ level }}_lanes(lanes, load_terms{{ level }}(ARGUMENTS, row, piece, totals));
  }
  {% else %}
  for (index_t piece = {{ first }}; piece < PIECES; piece += THREADS)
    lanes = combine{{ level }}_lanes(lanes, load_terms{{ level }}(ARGUMENTS, row, piece, totals));
  {% endif %}
  float total = lanes.s0;
  {% for lane in range(1, width) %}
  total = combine{{ level }}(total, {{ component("lanes", lane, width) }});
  {% endfor %}
  {% if across %}
  {{ across(level) | trim | indent(2) }}
  {% endif %}
  totals[{{ level }}] = total;
}
{% endfor %}
{% endmacro %}

{# For each of `count` nibbles, from `first` on, the shift that puts it at the top of its word. #}
{% macro nibble_shifts(count, first=0) -%}
(uint{{ count }})({% for each in range(first, first + count) %}{{ 28 - each % 8 * 4 }}{{ ", " if not loop.last }}{% endfor %})
{%- endmacro %}

{# A weight is code * scale + addend. `factor(name)` gives the weight's scale, zero or offset, as it is stored. #}
{% macro addend(factor) -%}
{{ "widen_offset(%s)" % factor("offset") if format.offset }}{{ " - widen_zero(%s) * widen_scale(%s)" % (factor("zero"), factor("scale")) if format.zero }}
{%- endmacro %}

{# Ends a work-group if nothing will read its vectors, which begin at `first`. #}
{% macro skip_unneeded(first=0) %}
{% if skips_rows %}
  const index_t needed = needed_rows(ARGUMENTS);
  if (needed <= {{ first }}) return;
{% endif %}
{% endmacro %}
