{# Every program: constants, the tensors that all its functions take, hooks, and then the kernels. #}
#pragma OPENCL FP_CONTRACT OFF
#define INLINE static inline __attribute__((always_inline))
#define UNROLL{{ "" if target.emulated else ' _Pragma("unroll")' }}
{% if target.is_cpu %}
// The hint says that the code is already vectorised, so the runtime doesn't pack work-items together.
#define KERNEL kernel __attribute__((reqd_work_group_size(THREADS, 1, 1), vec_type_hint(float16))) void
{% else %}
#define KERNEL kernel __attribute__((reqd_work_group_size(THREADS, 1, 1))) void
{% endif %}
typedef {{ index_type }} index_t;

{% for name, value in defines.items() %}
#define {{ name }} {{ value }}
{% endfor %}

#define TENSORS \
  {{ parameters | join(", \\\n  ") }}
#define ARGUMENTS {{ arguments | join(", ") }}

{% block instructions %}{% endblock %}
{% for function in functions %}
{{ function }}

{% endfor %}
{% block kernels %}{% endblock %}
