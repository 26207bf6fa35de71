{# The order that kernels/bands.py describes. #}
{% macro define(bands) %}
{% if bands %}
// A band of work-groups goes through every repeat of a broadcast operand while its part is in the cache.
INLINE index_t banded({{ "TENSORS, " if bands.has_sizes }}index_t group) {
  const index_t period = {{ bands.period }}, repeats = {{ bands.repeats }}, band = {{ bands.size }};
  if (group >= period * repeats) return group;
  const index_t first = group / (band * repeats) * band, within = group % (band * repeats);
  const index_t size = min(band, period - first);
  return within / size * period + first + within % size;
}

{% endif %}
{% endmacro %}

{% macro ordered(bands, group) %}{{ "banded(%s%s)" % ("ARGUMENTS, " * bands.has_sizes, group) if bands else group }}{% endmacro %}
