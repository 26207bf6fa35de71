{% extends "emit/base.cl" %}
{% import "emit/bands.cl" as order %}
{% block instructions %}{{ order.define(bands) }}{% endblock %}
{% block kernels %}
KERNEL(run) {
  const index_t group = {{ order.ordered(bands, "get_group_id(0)") }}, thread = get_local_id(0);
{% if target.is_cpu %}
  const index_t end = min((group + 1) * VECTORS_PER_ITEM, (index_t)VECTORS);
  for (index_t vector = group * VECTORS_PER_ITEM; vector < end; vector++) compute(ARGUMENTS, vector);
{% else %}
  {{ "if (VECTORS) " if may_be_all_tail }}compute(ARGUMENTS, group * THREADS * VECTORS_PER_ITEM + thread);
{% endif %}
{% if TAIL %}
  if (group == 0)
    for (index_t element = thread; element < TAIL; element += THREADS) compute_tail(ARGUMENTS, element);
{% endif %}
}
{% endblock %}
