{% extends "sort/common.cl" %}
{% from "sort/rounds.cl" import read, write %}

{% block kernels %}
// Puts `entry` in the gap at `at`, or below it, so that no entry of the heap precedes its children.
INLINE void sift_down(entry_t *heap, uint size, uint at, entry_t entry) {
  for (uint child = 2 * at + 1; child < size; at = child, child = 2 * at + 1) {
    child += PRECEDES(heap[child], heap[min(child + 1, size - 1)]);
    if (!PRECEDES(entry, heap[child])) break;
    heap[at] = heap[child];
  }
  heap[at] = entry;
}
{% for round in rounds %}

KERNEL({{ round.entry }}) {
  const index_t group = get_group_id(0), block = group % BLOCKS, tile = group / BLOCKS;
  const index_t first = tile * TILE, end = min(first + TILE, (index_t){{ round.length }});
  for (index_t row = block * ROWS_PER_GROUP; row < min((block + 1) * ROWS_PER_GROUP, (index_t)ROWS); row++) {
    entry_t heap[{{ room }}];
    for (int at = KEPT - 1; at >= 0; at--)
      sift_down(heap, KEPT, at, first + at < end ? {{ read(round, "first + at") }} : PADDING);
    for (index_t position = first + KEPT; position < end; position++) {
      const entry_t entry = {{ read(round, "position") }};
      if (PRECEDES(entry, heap[0])) sift_down(heap, KEPT, 0, entry);
    }
    for (int rank = KEPT - 1; rank >= 0; rank--) {
      {{ write(round, "row", "heap[0]") }};
      sift_down(heap, rank, 0, heap[rank]);
    }
  }
}
{% endfor %}
{% endblock %}
