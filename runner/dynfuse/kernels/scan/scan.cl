{% extends "emit/base.cl" %}
{% import "emit/ptx.cl" as ptx with context %}
{% set shuffled = [THREADS_PER_ROW, 32] | min if target.has_tensor_cores and not across_rows else 1 %}

{% block instructions %}
typedef {{ kind }} total_t;
#define RUN (STRIPS_PER_RUN * STRIP)
// The first strip of one of this work-item's runs.
#define FIRST_STRIP(step, run) ((((split * STEPS + (step)) * RUNS + (run)) * THREADS_PER_ROW + row_thread) * STRIPS_PER_RUN)
{% if shuffled > 1 %}
{{ ptx.shuffle() }}
{% if words > 1 %}
#define SHUFFLE_WORD(word, distance) as_uint(shuffle_xor(as_float(word), distance))
#define SHUFFLE(total, distance) \
  as_{{ kind }}((uint{{ words }})({% for word in range(words) %}{{ ", " if word }}SHUFFLE_WORD(as_uint{{ words }}(total).s{{ word }}, distance){% endfor %}))
{% else %}
#define SHUFFLE(total, distance) as_{{ kind }}(shuffle_xor(as_float(total), distance))
{% endif %}
{% endif %}
{% endblock %}

{% macro begin() %}
{% if THREADS_PER_ROW > shuffled %}
  local total_t partials[THREADS];
{% endif %}
{% if shuffled > 1 and target.emulated %}
  DECLARE_EXCHANGE;
{% endif %}
  const uint thread = get_local_id(0);
  const index_t group = get_group_id(0), block = group % BLOCKS, split = group / BLOCKS;
{% if across_rows %}
  const index_t own_row = block * ROWS_PER_GROUP + thread % ROWS_PER_GROUP, row_thread = thread / ROWS_PER_GROUP;
{% else %}
  const index_t own_row = block * ROWS_PER_GROUP + thread / THREADS_PER_ROW, row_thread = thread % THREADS_PER_ROW;
{% endif %}
  const index_t row = min(own_row, (index_t)(ROWS - 1));
{%- endmacro %}

{# Strips past the end repeat the last. No result that is stored depends on them. #}
{% macro load_runs() %}
total_t values[RUNS][RUN];
UNROLL for (int run = 0; run < RUNS; run++)
  UNROLL for (int each = 0; each < STRIPS_PER_RUN; each++)
    load(ARGUMENTS, row, min(FIRST_STRIP(step, run) + each, (index_t)(STRIPS - 1)), &values[run][each * STRIP]);
{%- endmacro %}

{# Widens `total` from a work-item's to its row's, and gathers in `before` the total of earlier work-items:
   by shuffles within a warp, and then by rounds in local memory. #}
{% macro scan_work_items() %}
total_t before = IDENTITY;
{% if shuffled > 1 %}
UNROLL for (int distance = 1; distance < {{ shuffled }}; distance *= 2) {
  const total_t other = SHUFFLE(total, distance);
  before = row_thread & distance ? combine(other, before) : before;
  total = combine(total, other);
}
{% endif %}
{% for done in (shuffled, shuffled * 16, shuffled * 256) if done < THREADS_PER_ROW %}
{% set count, stride = [THREADS_PER_ROW // done, 16] | min, done * (ROWS_PER_GROUP if across_rows else 1) %}
{
  barrier(CLK_LOCAL_MEM_FENCE);
  partials[thread] = total;
  barrier(CLK_LOCAL_MEM_FENCE);
  const uint own = thread / {{ stride }} % {{ count }}, first = thread - own * {{ stride }};
  total_t earlier = IDENTITY;
  total = partials[first];
  UNROLL for (uint other = 1; other < {{ count }}; other++) {
    earlier = other == own ? total : earlier;
    total = combine(total, partials[first + other * {{ stride }}]);
  }
  before = combine(earlier, before);
}
{% endfor %}
{% endmacro %}

{% block kernels %}
{% if part_totals %}
KERNEL(total_parts) {
{{ begin() }}
  total_t total = IDENTITY;
  // Backwards, so that the cache is left with what the next launch reads first.
  for (index_t step = STEPS - 1; step >= 0; step--) {
    {{ load_runs() | indent(4) }}
    total_t of_step = IDENTITY;
    UNROLL for (int run = 0; run < RUNS; run++)
      UNROLL for (int each = 0; each < RUN; each++) of_step = combine(of_step, values[run][each]);
    total = combine(total, of_step);
  }
  {{ scan_work_items() | trim | indent(2) }}
  if (own_row < ROWS && row_thread == 0)
{% if lanes > 1 %}
    vstore{{ lanes }}(total, row * SPLITS + split, {{ part_totals }});
{% else %}
    {{ part_totals }}[row * SPLITS + split] = total;
{% endif %}
}

{% endif %}
KERNEL(run) {
{{ begin() }}
{% if part_totals %}
  total_t total = IDENTITY;
  for (index_t part = row_thread; part < split; part += THREADS_PER_ROW)
{% if lanes > 1 %}
    total = combine(total, vload{{ lanes }}(row * SPLITS + part, {{ part_totals }}));
{% else %}
    total = combine(total, {{ part_totals }}[row * SPLITS + part]);
{% endif %}
  {{ scan_work_items() | trim | indent(2) }}
  const total_t earlier_parts = total;

{% endif %}
  total_t carry = IDENTITY;
  for (index_t step = 0; step < STEPS; step++) {
    {{ load_runs() | indent(4) }}
    UNROLL for (int run = 0; run < RUNS; run++) {
      total_t total = IDENTITY;
      UNROLL for (int each = 0; each < RUN; each++) {
        const total_t next = combine(total, values[run][each]);
        values[run][each] = {{ "total" if is_exclusive else "next" }};
        total = next;
      }
      {{ scan_work_items() | trim | indent(6) }}
      before = {{ "combine(earlier_parts, combine(carry, before))" if part_totals else "combine(carry, before)" }};
      carry = combine(carry, total);
      UNROLL for (int each = 0; each < RUN; each++) values[run][each] = combine(before, values[run][each]);
      UNROLL for (int each = 0; each < STRIPS_PER_RUN; each++) {
        const index_t strip = FIRST_STRIP(step, run) + each;
        if (own_row < ROWS && strip < STRIPS) store(ARGUMENTS, row, strip, &values[run][each * STRIP]);
      }
    }
  }
}
{% endblock %}
