{# Every program: constants, the tensors that all its functions take, hooks, and then the kernels. #}
// {{ schedule }}
// {{ tiling | string | wordwrap(108, wrapstring="\n//   ") }}
{% if is_brief and not target.is_cpu %}
{{ OVERLAP_MARK }}this brief kernel's launch with the end of the one before it
{% endif %}
#pragma OPENCL FP_CONTRACT OFF
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
{% if not target.has_fast_fma %}
#define fma mad
{% endif %}
{% if Workaround.NO_VECTORIZER in target.workarounds %}
// This compiler gets some loops wrong when it vectorises them, so it is left none, nor work-items to pack.
#define for _Pragma("clang loop vectorize(disable)") for
{% set hint = ", intel_vec_len_hint(1)" %}
{% elif target.is_cpu %}
// The hint says that the code is already vectorised, so the runtime doesn't pack work-items together.
{% set hint = ", vec_type_hint(float16)" %}
{% endif %}
{% if target.is_cpu %}
// NVIDIA's compiler is a clang too, but its built-in functions take no global pointers.
#if defined(__clang__) && !defined(__NV_CL_C_VERSION)
#define HAS_CACHE_HINTS
#endif
{% endif %}
#define KERNEL(name) kernel __attribute__((reqd_work_group_size(THREADS, 1, 1){{ hint | default }})) void name(PARAMETERS({{ "restrict" if loads_may_move | default(true) }}))
typedef {{ index_type }} index_t;

{% for name, value in defines.items() %}
#define {{ name }} {{ value }}
{% endfor %}

#define PARAMETERS(unaliased) \
  {{ parameters | join(", \\\n  ") }}
#define TENSORS PARAMETERS()
#define ARGUMENTS {{ arguments | join(", ") }}

{% block instructions %}{% endblock %}
{% for function in functions %}
{{ function }}

{% endfor %}
{% block kernels %}{% endblock %}
