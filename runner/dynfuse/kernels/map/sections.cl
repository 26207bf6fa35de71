{% extends "emit/base.cl" %}
{% block kernels %}
KERNEL(run) {
  const index_t group = get_group_id(0);
{% for section in sections %}
  {{ "else " if not loop.first }}if (group < {{ section.end }}) {
    const index_t first = (group - {{ section.start }}) * THREADS * {{ section.per_item }};
{% if target.is_cpu %}
    const index_t end = min(first + {{ section.per_item }}, (index_t){{ section.vectors }});
    for (index_t vector = first; vector < end; vector++) compute{{ loop.index0 }}(ARGUMENTS, vector);
{% else %}
    compute{{ loop.index0 }}(ARGUMENTS, first + get_local_id(0));
{% endif %}
  }
{% endfor %}
}
{% endblock %}
