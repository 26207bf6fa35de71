{% extends "emit/base.cl" %}
{% import "emit/ptx.cl" as ptx with context %}
{% import "emit/bands.cl" as order %}

{% set may_shuffle = target.has_tensor_cores and not layout.across_rows and THREADS_PER_ROW > 1 %}

{% block instructions %}
{% if may_shuffle %}
{{ ptx.shuffle() }}
{% endif %}
{% if target.has_tensor_cores and counts_arrivals %}
{{ ptx.arrival() }}
{% endif %}
{{ order.define(bands) }}{% endblock %}

{# Leaves every work-item of a row with the same bits. #}
{% macro finish(total) %}
{% set partials = total.name ~ "_partials" if total.kind == "float" else "partials.of_" ~ total.kind %}
  {{ total.kind }} {{ total.name }} = {{ total.own_partial }};
{% if not layout.across_rows %}
{{ finish_along_rows(total, partials) -}}
{% elif THREADS_PER_ROW > 1 or total.interleaved_kind %}
{{ finish_across_rows(total, partials) -}}
{% endif %}
{% endmacro %}

{# Shuffles within a warp, then rounds in local memory. #}
{% macro finish_along_rows(total, partials) %}
{% set shuffled = [THREADS_PER_ROW, 32] | min if total.shuffles else 1 %}
{% if shuffled > 1 %}
  UNROLL for (int distance = {{ shuffled // 2 }}; distance; distance /= 2)
    {{ total.name }} = {{ total.combine }}({{ total.name }}, shuffle_xor({{ total.name }}, distance));
{% endif %}
{% for stride in (shuffled, shuffled * 16, shuffled * 256) if stride < THREADS_PER_ROW %}
{% set count = [THREADS_PER_ROW // stride, 16] | min %}
  {
    {% if not loop.first or total.kind != "float" %}
    barrier(CLK_LOCAL_MEM_FENCE);
    {% endif %}
    {{ partials }}[thread] = {{ total.name }};
    barrier(CLK_LOCAL_MEM_FENCE);
    const uint first = thread - thread / {{ stride }} % {{ count }} * {{ stride }};
    {{ total.name }} = {{ partials }}[first];
    UNROLL for (int other = 1; other < {{ count }}; other++)
      {{ total.name }} = {{ total.combine }}({{ total.name }}, {{ partials }}[first + other * {{ stride }}]);
  }
{% endfor %}
{% endmacro %}

{# These totals are whole vectors, so only a row's first work-items combine them, and the rest read the result. #}
{% macro finish_across_rows(total, partials) %}
  barrier(CLK_LOCAL_MEM_FENCE);
  {{ partials }}[thread] = {{ total.name }};
  barrier(CLK_LOCAL_MEM_FENCE);
{% for before in (THREADS_PER_ROW, THREADS_PER_ROW // 16, THREADS_PER_ROW // 256) if before > 1 %}
{% set after = [before // 16, 1] | max %}
  if (row_thread < {{ after }}) {
    UNROLL for (int other = {{ after }}; other < {{ before }}; other += {{ after }})
      {{ total.name }} = {{ total.combine }}({{ total.name }}, {{ partials }}[thread + other * ROWS_PER_GROUP]);
    {{ partials }}[thread] = {{ total.name }};
  }
  barrier(CLK_LOCAL_MEM_FENCE);
{% endfor %}
{% if total.interleaved_kind %}
{{ share_among_interleaved(total, partials) -}}
{% else %}
  {{ total.name }} = {{ partials }}[thread % ROWS_PER_GROUP];
{% endif %}
{% endmacro %}

{# One work-item combines the parts of each interleaved row, and every lane then takes its own row's total. #}
{% macro share_among_interleaved(total, partials) %}
{% set width, ways = layout.width, layout.interleave %}
  {
    local {{ total.interleaved_kind }} *parts = (local {{ total.interleaved_kind }} *){{ partials }};
    for (uint first = thread * {{ ways }}; first < ROWS_PER_GROUP * {{ width }}; first += THREADS * {{ ways }}) {
      {{ total.kind }} whole = parts[first];
      for (int other = 1; other < {{ ways }}; other++) whole = {{ total.combine }}(whole, ({{ total.kind }})parts[first + other]);
      parts[first] = {{ component("whole", 0, width) }};
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    const uint own = thread % ROWS_PER_GROUP * {{ width }};
    {{ total.name }} = ({{ total.kind }})({% for lane in range(width) %}parts[(own + {{ lane }}) / {{ ways }} * {{ ways }}]{{ ", " if not loop.last }}{% endfor %});
  }
{% endmacro %}

{# A few steps fill the tiles, with no barrier between their loads. The work-items then copy the tiles out. #}
{% macro staged_loop(each) %}
{% set unroll, barrier = ('_Pragma("unroll 1")', "") if target.is_cpu else ("UNROLL", "barrier(CLK_LOCAL_MEM_FENCE);") %}
  {{ "UNROLL " if layout.keeps_row and not target.is_cpu }}for (index_t tile = {{ range_of("tile", tile_count, each.is_reversed) }}) {
    {{ unroll }} for (index_t tile_step = 0; tile_step < {{ layout.staged_steps }}; tile_step++) {
      const index_t step = tile * {{ layout.staged_steps }} + tile_step;
{% if each.steps is string and target.is_cpu %}
      if (step >= {{ each.steps }}) break;
{% endif %}
      {{ each.body | indent(6) }}
    }
{% if barrier %}
    {{ barrier }}
{% endif %}
{% for rounds, statements in each.copies %}
    {{ unroll }} for (index_t round = 0; round < {{ rounds }}; round++) {
      {{ statements | indent(6) }}
    }
{% endfor %}
{% if tile_count != 1 and barrier %}
    {{ barrier }}
{% endif %}
  }
{% endmacro %}

{% macro range_of(name, count, is_reversed) %}
{% set last = count - 1 if count is number else count ~ " - 1" %}
{{ "%s; %s >= 0; %s--" % (last, name, name) if is_reversed else "0; %s < %s; %s++" % (name, count, name) }}
{%- endmacro %}

{% block kernels %}
{% for entry, loops in entries %}
{% set totals = loops | map(attribute="totals") | sum(start=[]) %}
KERNEL({{ entry }}) {
{% if THREADS_PER_ROW > 1 or layout.interleave > 1 %}
{% for total in totals if total.kind == "float" %}
  local float {{ total.name }}_partials[THREADS] __attribute__((aligned(16)));
{% endfor %}
{% set kinds = totals | map(attribute="kind") | reject("eq", "float") | unique | list %}
{% if kinds %}
  local union { {% for kind in kinds %}{{ kind }} of_{{ kind }}[THREADS]; {% endfor %}} partials;
{% endif %}
{% endif %}
{% for tile in tiles if loops | selectattr("copies") | list %}
  {{ tile }}
{% endfor %}
{% if counts_arrivals %}
  local int arrivals;
{% endif %}
{% if may_shuffle and target.emulated %}
  DECLARE_EXCHANGE;
{% endif %}
  const uint thread = get_local_id(0);
{% if BLOCKS is number or layout.splits > 1 %}
  const index_t group = get_group_id(0), block = {{ order.ordered(bands, "group % BLOCKS") }}, split = group / BLOCKS;
{% else %}
  const index_t group = get_group_id(0), block = {{ order.ordered(bands, "group") }}, split = 0;
{% endif %}
{% if layout.across_rows %}
  const index_t row_strip = block * ROWS_PER_GROUP + thread % ROWS_PER_GROUP, row_thread = thread / ROWS_PER_GROUP;
{% else %}
  const index_t row_strip = block * ROWS_PER_GROUP + thread / THREADS_PER_ROW, row_thread = thread % THREADS_PER_ROW;
{% endif %}
{% for each in loops %}

{% if each.before %}
  {{ each.before | indent(2) }}
{% endif %}
{% if each.copies %}
{{ staged_loop(each) }}{% elif each.steps %}
{# A CPU unrolls only short rows, whose divisions of the step then become constants. #}
{% set is_unrolled = layout.keeps_row and (not target.is_cpu or each.steps is number and each.steps <= 16) %}
{# Registers are laid out for the longest row. The first pass skips no step, so that its loads are in flight together. #}
{% set steps = layout.steps if is_unrolled else each.steps %}
  {{ "if (!%s) " % each.unless if each.unless }}{{ "UNROLL " if is_unrolled else "" if target.is_cpu else '_Pragma("unroll %d") ' % ([4, 16 // layout.width] | max) }}for (index_t step = {{ range_of("step", steps, each.is_reversed) }}) {
{% if steps != each.steps and not loop.first %}
    if (step >= {{ each.steps }}) continue;
{% endif %}
    {{ each.body | indent(4) }}
  }
{% endif %}
{% for total in each.totals %}
{{ finish(total) }}{% endfor %}
{% if each.waits_for_splits %}
  if (!is_last_to_arrive(counters + block, {{ layout.splits }}, &arrivals)) return;
{% endif %}
{% endfor %}
}

{% endfor %}
{% endblock %}
