{% extends "emit/base.cl" %}
{% block kernels %}
KERNEL(run) {
  if (get_global_id(0) < ITEMS) compute(ARGUMENTS, get_global_id(0));
}
{% endblock %}
