{% extends "sort/common.cl" %}
{% from "sort/rounds.cl" import read, write %}

{% block kernels %}
{# A tile holds the longest row. A shorter one takes only the first few of its work-items, and fewer merges. #}
{% set sharing, if_sharing = ("sharing", "if (row_thread < sharing) ") if may_be_short else ("THREADS_PER_ROW", "") %}
#define PITCH (TILE{{ " | 1" if across_rows }})
#define ORDER(low, high) { \
  const entry_t a = entries[low], b = entries[high]; \
  const bool is_swapped = PRECEDES(b, a); \
  entries[low] = is_swapped ? b : a, entries[high] = is_swapped ? a : b; \
}

INLINE void sort_in_registers(entry_t *entries) {
{% for layer in network %}
  {% for low, high in layer %}ORDER({{ low }}, {{ high }}){{ " " if not loop.last }}{% endfor %}

{% endfor %}
}

// The ITEMS entries that follow the first `skipped` in the merge of two adjacent runs, each of `length`.
INLINE void merge(local const entry_t *runs, uint length, uint skipped, entry_t *entries) {
  // The merge path: how many of the skipped entries are the left run's.
  uint left = max(skipped, length) - length;
  for (uint most = min(skipped, length); left < most;) {
    const uint middle = (left + most) / 2;
    const entry_t a = runs[middle], b = runs[length + skipped - 1 - middle];
    const bool is_skipped = PRECEDES(a, b);
    left = is_skipped ? middle + 1 : left, most = is_skipped ? most : middle;
  }
  uint right = length + skipped - left;
  entry_t a = left < length ? runs[left] : PADDING, b = right < 2 * length ? runs[right] : PADDING;
  UNROLL for (int item = 0; item < ITEMS; item++) {
    const bool is_left = PRECEDES(a, b);
    entries[item] = is_left ? a : b;
    left += is_left, right += !is_left;
    const uint at = is_left ? left : right, end = is_left ? length : 2 * length;
    const entry_t next = at < end ? runs[at] : PADDING;
    a = is_left ? next : a, b = is_left ? b : next;
  }
}

// Leaves the KEPT least of a row's work-items' entries at the start of `tile`, in order. A run spans `span`
// work-items. Once it holds all that is kept it stops growing, and each merge leaves half of them idle.
INLINE void sort_tile(local entry_t *tile, uint row_thread, entry_t *entries{{ ", uint sharing" if may_be_short }}) {
  {{ if_sharing }}sort_in_registers(entries);
  {{ if_sharing }}UNROLL for (int item = 0; item < ITEMS; item++) tile[row_thread * ITEMS + item] = entries[item];
  barrier(CLK_LOCAL_MEM_FENCE);
  for (uint pairs = {{ sharing }} / 2, span = 1; pairs; pairs /= 2) {
    const uint merged_span = min(2 * span, (uint)KEPT_SPAN), within = row_thread & (merged_span - 1);
    const uint first = (row_thread - within) * (merged_span > span ? 1 : 2);
    const bool is_busy = row_thread < pairs * merged_span;
    if (is_busy) merge(tile + first * ITEMS, span * ITEMS, within * ITEMS, entries);
    barrier(CLK_LOCAL_MEM_FENCE);
    if (is_busy) {
      UNROLL for (int item = 0; item < ITEMS; item++) tile[row_thread * ITEMS + item] = entries[item];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    span = merged_span;
  }
}
{% for round in rounds %}

KERNEL({{ round.entry }}) {
  local entry_t tiles[ROWS_PER_GROUP * PITCH];
  const uint thread = get_local_id(0);
  const index_t group = get_group_id(0), first_row = group % BLOCKS * ROWS_PER_GROUP, tile = group / BLOCKS;
{% if across_rows %}
  const uint own = thread % ROWS_PER_GROUP, row_thread = thread / ROWS_PER_GROUP;
{% else %}
  const uint own = thread / THREADS_PER_ROW, row_thread = thread % THREADS_PER_ROW;
{% endif %}
  const index_t row = min(first_row + (index_t)own, (index_t)(ROWS - 1));
{% if may_be_short %}
  const uint sharing = 1u << (32 - clz((uint)(LENGTH - 1) / ITEMS));
{% endif %}

  // Entries are distinct, so it doesn't matter which work-item starts with which.
  entry_t entries[ITEMS];
  {{ if_sharing }}UNROLL for (int item = 0; item < ITEMS; item++) {
    const index_t position = tile * TILE + item * {{ sharing }} + row_thread, last = {{ round.last }};
    entries[item] = {{ read(round, "min(position, last)") }} | (position > last ? PADDING : (entry_t)0);
  }
  sort_tile(tiles + own * PITCH, row_thread, entries{{ ", sharing" if may_be_short }});
  for (uint slot = thread; slot < ROWS_PER_GROUP * KEPT; slot += THREADS) {
{% if across_rows %}
    const index_t each = slot % ROWS_PER_GROUP, rank = slot / ROWS_PER_GROUP;
{% else %}
    const index_t each = slot / KEPT, rank = slot % KEPT;
{% endif %}
    if (first_row + each < ROWS) {{ write(round, "(first_row + each)", "tiles[each * PITCH + rank]") }};
  }
}
{% endfor %}
{% endblock %}
