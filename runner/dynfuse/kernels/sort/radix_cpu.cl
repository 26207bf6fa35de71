{% extends "sort/radix.cl" %}

{% block passes %}
INLINE void count(TENSORS, int pass) {
  OWN_PART;
  uint sizes[DIGITS] = {0};
  for (index_t position = first; position < end; position++) {
    const entry_t entry = entry_to_count(ARGUMENTS, pass, row, position);
    if (pass == 0) place(ARGUMENTS, 0, row, position, entry);
    sizes[digit_of(entry, pass)]++;
  }
  for (uint digit = 0; digit < DIGITS; digit++) COUNTS(row, part)[digit] = sizes[digit];
}

INLINE void scatter(TENSORS, int pass) {
  OWN_PART;
  uint next[DIGITS], total = 0;
  for (uint digit = 0; digit < DIGITS; digit++)
    for (index_t each = 0; each < PARTS; each++) {
      if (each == part) next[digit] = total;
      total += COUNTS(row, each)[digit];
    }
  for (index_t position = first; position < end; position++) {
    const entry_t entry = stored_entry(ARGUMENTS, pass, row, position);
    place(ARGUMENTS, pass + 1, row, next[digit_of(entry, pass)]++, entry);
  }
}

{% for pass in range(PASSES) %}
KERNEL(count{{ pass }}) { count(ARGUMENTS, {{ pass }}); }
KERNEL(scatter{{ pass }}) { scatter(ARGUMENTS, {{ pass }}); }
{% endfor %}
{% endblock %}
