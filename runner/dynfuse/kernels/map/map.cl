{% extends "emit/base.cl" %}
{% import "emit/bands.cl" as order %}
{% block instructions %}{{ order.define(bands) }}{% endblock %}
{% block kernels %}
KERNEL(run) {
  const index_t group = {{ order.ordered(bands, "get_group_id(0)") }}, thread = get_local_id(0);
{% if target.is_cpu %}
  const index_t end = min((group + 1) * VECTORS_PER_ITEM, (index_t)VECTORS);
{% if VECTORS_PER_RUN is defined %}
  const index_t first = group * VECTORS_PER_ITEM;
  for (index_t line = first / VECTORS_PER_RUN; line * VECTORS_PER_RUN < end; line++) {
    const index_t start = line * VECTORS_PER_RUN, stop = min(end - start, (index_t)VECTORS_PER_RUN);
    for (index_t vector = max(first - start, (index_t)0); vector < stop; vector++) compute(ARGUMENTS, line, vector);
  }
{% else %}
  for (index_t vector = group * VECTORS_PER_ITEM; vector < end; vector++) compute(ARGUMENTS, vector);
{% endif %}
{% else %}
  {{ "if (VECTORS) " if may_be_all_tail }}compute(ARGUMENTS, group * THREADS * VECTORS_PER_ITEM + thread);
{% endif %}
{% if TAIL %}
  if (group == 0)
    for (index_t element = thread; element < TAIL; element += THREADS) compute_tail(ARGUMENTS, element);
{% endif %}
}
{% endblock %}
