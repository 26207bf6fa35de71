{% extends "sort/common.cl" %}

{% block kernels %}
KERNEL(run) {
  local entry_t entries[THREADS] __attribute__((aligned(16)));
  const index_t row = get_group_id(0), column = get_local_id(0);
  const entry_t own = column < LENGTH ? load(ARGUMENTS, row, column) : PADDING;
  entries[column] = own;
  barrier(CLK_LOCAL_MEM_FENCE);

  // Four counts, so that no addition waits for the one before.
  int counts[4] = {0, 0, 0, 0};
  _Pragma("unroll 1") for (int first = 0; first < LENGTH; first += 32)
    UNROLL for (int other = 0; other < 32; other++) counts[other % 4] += PRECEDES(entries[first + other], own);
  const index_t rank = counts[0] + counts[1] + counts[2] + counts[3];
  if (column < LENGTH && rank < KEPT) store(ARGUMENTS, row, rank, own);
}
{% endblock %}
