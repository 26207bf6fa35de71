{# What the passes of a radix sort read and write. The first count evaluates the entries, and stores them. #}
{% extends "sort/common.cl" %}

{% block kernels %}
#define SOURCE(pass) ((pass) % 2 ? {{ buffers[-1] }} : {{ buffers[0] }})
// For each digit, its count in one part of a row. After the last part come the row's totals.
#define COUNTS(row, part) ({{ counts }} + ((size_t)(row) * (PARTS + 1) + (part)) * DIGITS)

INLINE uint digit_of(entry_t entry, int pass) {
  return (uint)(entry{{ ".y >> (" if is_wide else " >> (ORDERED_BITS + " }}pass * DIGIT_BITS)) % DIGITS;
}

INLINE entry_t stored_entry(TENSORS, int pass, index_t row, index_t position) {
  return READ(SOURCE(pass), (size_t)row * LENGTH + position);
}

INLINE entry_t entry_to_count(TENSORS, int pass, index_t row, index_t position) {
  return pass ? stored_entry(ARGUMENTS, pass, row, position) : load(ARGUMENTS, row, position);
}

// Hands an entry to `pass`, or after the last one to the epilogue.
INLINE void place(TENSORS, int pass, index_t row, index_t position, entry_t entry) {
  if (pass < PASSES) WRITE(SOURCE(pass), (size_t)row * LENGTH + position, entry);
  else if (position < KEPT) store(ARGUMENTS, row, position, entry);
}

#define OWN_PART \
  const index_t group = get_group_id(0), row = group % ROWS, part = group / ROWS; \
  const index_t first = part * PART, end = first + min((index_t)PART, LENGTH - first)

{% block passes %}{% endblock %}
{% endblock %}
