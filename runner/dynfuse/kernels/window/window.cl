{% extends "emit/base.cl" %}
{% block kernels %}
KERNEL(run) {
  const index_t item = get_global_id(0);
  if (item >= ITEMS) return;
{% for total in totals %}
  {{ kind }} {{ total }} = {{ identity }};
{% endfor %}
  for (index_t step = 0; step < STEPS; step++) {
    {{ taps | indent(4) }}
  }
  {{ epilogue | indent(2) }}
}
{% endblock %}
