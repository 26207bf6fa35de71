{# The second launch of split-K and split-KV. Work-items combine every few splits of a result, and then each other's totals. #}

{# `finish_row` is a statement to run once for each row of results. #}
{% macro kernel(merge, finish_row=none) %}
{% set splits, m, n, matrix = merge.sizes.splits, merge.sizes.m, merge.sizes.n, merge.sizes.matrix %}
#define THREADS_PER_RESULT {{ merge.threads_per_result }}
#define GROUP_RESULTS (THREADS / THREADS_PER_RESULT)

KERNEL(merge) {
{% if merge.threads_per_result > 1 %}
  local partial_t totals[THREADS];
{% endif %}
{% if releases | default(false) %}
  RELEASE_SUCCESSORS;
{% endif %}
  const uint thread = get_local_id(0), first = thread / GROUP_RESULTS;
  const index_t own = get_group_id(0) * GROUP_RESULTS + thread % GROUP_RESULTS;
  const index_t result = min(own, (index_t){{ merge.sizes.last }});
  partial_t total = load_partial(ARGUMENTS, first, result);
  _Pragma("unroll 8") for (uint split = first + THREADS_PER_RESULT; split < {{ splits }}; split += THREADS_PER_RESULT)
    total = combined(total, load_partial(ARGUMENTS, split, result));
{% if merge.threads_per_result > 1 %}
  totals[thread] = total;
  barrier(CLK_LOCAL_MEM_FENCE);
{% endif %}
  if (first == 0 && own == result) {
{% if merge.threads_per_result > 1 %}
    UNROLL for (int other = 1; other < THREADS_PER_RESULT; other++) total = combined(total, totals[thread + other * GROUP_RESULTS]);
{% endif %}
    merged_epilogue(ARGUMENTS, result / {{ matrix }}, result / {{ n }} % {{ m }}, result % {{ n }}, RESULT_OF(total));
{% if finish_row %}
    const index_t batch = result / {{ matrix }}, m = result / {{ n }} % {{ m }};
    if (result % {{ n }} == 0) {{ finish_row }};
{% endif %}
  }
}
{% endmacro %}

{% macro sums(merge, type) %}
typedef {{ vector_of(type, merge.width) }} partial_t;
#define RESULT_OF(total) (total)
{% if merge.partials.dtype == "i32" %}
{% set ints = vector_of("int", merge.width) %}
#define combined(a, b) as_{{ ints }}(as_u{{ ints }}(a) + as_u{{ ints }}(b))
{% else %}
#define combined(a, b) {{ "((a) + (b))" if type in ("float", "double") else "multiply_add(a, 1, b)" }}
{% endif %}
INLINE partial_t load_partial(TENSORS, index_t split, index_t result) {
  return {{ "((global const partial_t *)%s)" % merge.partials.name if merge.width > 1 else merge.partials.name }}[(size_t)split * {{ merge.sizes.results }} + result];
}
{{ kernel(merge) }}
{% endmacro %}

{% macro softmax(merge, statistics) %}
typedef struct { float acc, row_max, row_sum; } partial_t;
#define RESULT_OF(total) ((total).acc * NORMALIZER((total).row_sum))
INLINE partial_t load_partial(TENSORS, index_t split, index_t result) {
  const size_t at = (size_t)split * {{ merge.sizes.results }} + result, row = at / {{ merge.sizes.n }};
  const partial_t partial = {{ "{" }}{{ merge.partials.name }}[at], {{ statistics.name }}[2 * row], {{ statistics.name }}[2 * row + 1]};
  return partial;
}
INLINE partial_t combined(partial_t a, partial_t b) {
  const float highest = fmax(a.row_max, b.row_max), origin = highest == -INFINITY ? 0 : highest;
  const float of_a = power_of_two((a.row_max - origin) * TO_EXPONENT), of_b = power_of_two((b.row_max - origin) * TO_EXPONENT);
  const partial_t total = {a.acc * GUARDED(of_a) + b.acc * GUARDED(of_b), highest, a.row_sum * of_a + b.row_sum * of_b};
  return total;
}
{{ kernel(merge, stores_log_sum_exp and "store_log_sum_exp(ARGUMENTS, batch, m, total.row_max, total.row_sum)") }}
{% endmacro %}
