{% extends "sort/radix.cl" %}
{% import "emit/ptx.cl" as ptx with context %}

{% block passes %}
#define WARP {{ [THREADS, 32] | min }}
#define WARPS (THREADS / WARP)
#define SYNC barrier(CLK_LOCAL_MEM_FENCE)
#define EACH_DIGIT for (uint digit = get_local_id(0); digit < DIGITS; digit += THREADS)

INLINE void count(TENSORS, int pass, local uint *sizes) {
  OWN_PART;
  EACH_DIGIT sizes[digit] = 0;
  SYNC;
  for (index_t start = first + get_local_id(0); start < end; start += TILE) {
    entry_t entries[ITEMS];
    UNROLL for (int item = 0; item < ITEMS; item++)
      entries[item] = entry_to_count(ARGUMENTS, pass, row, min(start + item * THREADS, end - 1));
    UNROLL for (int item = 0; item < ITEMS; item++)
      if (start + item * THREADS < end) {
        if (pass == 0) place(ARGUMENTS, 0, row, start + item * THREADS, entries[item]);
        atomic_inc(&sizes[digit_of(entries[item], pass)]);
      }
  }
  SYNC;
  EACH_DIGIT COUNTS(row, part)[digit] = sizes[digit];
}

{% if sums_counts %}
// Replaces each count by the sum of those in earlier parts. A digit's work-items take a run of parts each.
INLINE void sum(TENSORS, local uint *run_totals) {
  const uint thread = get_local_id(0), digits = min(THREADS / THREADS_PER_DIGIT, DIGITS), own = thread / digits;
  const index_t group = get_group_id(0), row = group % ROWS, digit = group / ROWS * digits + thread % digits;
  const uint run = ({{ most_parts }} + THREADS_PER_DIGIT - 1) / THREADS_PER_DIGIT;
  const uint first = own * run, end = min(first + run, (uint)PARTS);
  uint sizes[({{ most_parts }} + THREADS_PER_DIGIT - 1) / THREADS_PER_DIGIT], total = 0;
  UNROLL for (uint each = 0; each < run; each++) sizes[each] = first + each < end ? COUNTS(row, first + each)[digit] : 0;
  UNROLL for (uint each = 0; each < run; each++) total += sizes[each];
  run_totals[thread] = total;
  SYNC;
  total = 0;
  for (uint earlier = 0; earlier < own; earlier++) total += run_totals[earlier * digits + thread % digits];
  UNROLL for (uint each = 0; each < run; each++) {
    if (first + each < end) COUNTS(row, first + each)[digit] = total;
    total += sizes[each];
  }
  if (own == THREADS_PER_DIGIT - 1) COUNTS(row, PARTS)[digit] = total;
}

{% endif %}
typedef struct {
  entry_t tile[TILE];
  // By digit: how many entries each warp has seen, and later where in the tile they go.
  uint seen[WARPS][DIGITS];
{% if not target.has_ptx %}
  uint peers[WARPS][DIGITS];
{% endif %}
  // By digit: how many the tile has, where in the row the next goes, and how far the tile's move.
  uint sizes[DIGITS], next[DIGITS], shifts[DIGITS];
  uint sizes_of_16[DIGITS / 16];
} tables_t;

// Leaves in `shifts` the sum of the lower digits' sizes, for the work-item that has the digit.
INLINE void sum_sizes(local tables_t *tables) {
  SYNC;
  for (uint each = get_local_id(0); each < DIGITS / 16; each += THREADS) {
    uint total = 0;
    UNROLL for (uint digit = each * 16; digit < each * 16 + 16; digit++) {
      tables->shifts[digit] = total;
      total += tables->sizes[digit];
    }
    tables->sizes_of_16[each] = total;
  }
  SYNC;
  EACH_DIGIT {
    uint total = 0;
    UNROLL for (uint each = 0; each < DIGITS / 16; each++) total += each < digit / 16 ? tables->sizes_of_16[each] : 0;
    tables->shifts[digit] += total;
  }
}

{% if target.has_ptx %}
{{ ptx.work_item() }}
{{ ptx.ballot() }}
{% else %}
#define SYNC_WARP SYNC
{% endif %}
// How many entries of this digit the warp has had before this lane's. Peers are lanes with the same digit.
INLINE uint rank_in_warp(local tables_t *tables, uint warp, uint lane, uint digit) {
{% if target.has_ptx %}
  uint peers = ~0u;
  UNROLL for (int bit = 0; bit < DIGIT_BITS; bit++) {
    const uint is_set = digit & 1 << bit, lanes = ballot(is_set);
    peers &= is_set ? lanes : ~lanes;
  }
{% else %}
  atomic_or(&tables->peers[warp][digit], 1u << lane);
  SYNC_WARP;
  const uint peers = tables->peers[warp][digit];
{% endif %}
  const uint rank = tables->seen[warp][digit] + popcount(peers & ((1u << lane) - 1));
  SYNC_WARP;
  if (peers >> lane == 1) {
    tables->seen[warp][digit] = rank + 1;
{% if not target.has_ptx %}
    tables->peers[warp][digit] = 0;
{% endif %}
  }
  SYNC_WARP;
  return rank;
}

// Each tile is first ordered in local memory, so that the entries of a digit are written side by side.
INLINE void scatter(TENSORS, int pass, local tables_t *tables) {
  OWN_PART;
  const uint thread = get_local_id(0), warp = thread / WARP, lane = thread % WARP;
  EACH_DIGIT {
{% if sums_counts %}
    const uint total = COUNTS(row, PARTS)[digit], earlier = COUNTS(row, part)[digit];
{% else %}
    uint total = 0, earlier = 0;
    {{ "UNROLL" if PARTS is number else '_Pragma("unroll 8")' }} for (int each = 0; each < PARTS; each++) {
      earlier = each == part ? total : earlier;
      total += COUNTS(row, each)[digit];
    }
{% endif %}
    tables->sizes[digit] = total, tables->next[digit] = earlier;
  }
  sum_sizes(tables);
  EACH_DIGIT tables->next[digit] += tables->shifts[digit];

  for (index_t start = first; start < end; start += TILE) {
    entry_t entries[ITEMS];
    UNROLL for (int item = 0; item < ITEMS; item++) {
      const index_t position = start + (warp * ITEMS + item) * WARP + lane;
      entries[item] = position < end ? stored_entry(ARGUMENTS, pass, row, position) : PADDING;
    }
    for (uint digit = lane; digit < DIGITS; digit += WARP)
      tables->seen[warp][digit] = {{ "tables->peers[warp][digit] = " if not target.has_ptx }}0;
    SYNC_WARP;
    uint ranks[ITEMS];
    UNROLL for (int item = 0; item < ITEMS; item++)
      ranks[item] = rank_in_warp(tables, warp, lane, digit_of(entries[item], pass));
    SYNC;

    EACH_DIGIT {
      uint size = 0;
      UNROLL for (int each = 0; each < WARPS; each++) size += tables->seen[each][digit];
      tables->sizes[digit] = size;
    }
    sum_sizes(tables);
    EACH_DIGIT {
      uint slot = tables->shifts[digit];
      tables->shifts[digit] = tables->next[digit] - slot;
      tables->next[digit] += tables->sizes[digit];
      UNROLL for (int each = 0; each < WARPS; each++) {
        const uint seen = tables->seen[each][digit];
        tables->seen[each][digit] = slot;
        slot += seen;
      }
    }
    SYNC;
    UNROLL for (int item = 0; item < ITEMS; item++)
      tables->tile[tables->seen[warp][digit_of(entries[item], pass)] + ranks[item]] = entries[item];
    SYNC;

    UNROLL for (int item = 0; item < ITEMS; item++) {
      const uint slot = item * THREADS + thread;
      const entry_t entry = tables->tile[slot];
      if (slot < end - start) place(ARGUMENTS, pass + 1, row, slot + tables->shifts[digit_of(entry, pass)], entry);
    }
  }
}
{% for pass in range(PASSES) %}

KERNEL(count{{ pass }}) { local uint sizes[DIGITS]; count(ARGUMENTS, {{ pass }}, sizes); }
{% if sums_counts %}
KERNEL(sum{{ pass }}) { local uint run_totals[THREADS]; sum(ARGUMENTS, run_totals); }
{% endif %}
KERNEL(scatter{{ pass }}) { local tables_t tables; scatter(ARGUMENTS, {{ pass }}, &tables); }
{% endfor %}
{% endblock %}
