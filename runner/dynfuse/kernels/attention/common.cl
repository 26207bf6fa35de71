{# What attention on GPUs has in common: which queries and keys a work-group takes, and the merge of split keys. #}
{% extends "emit/base.cl" %}
{% import "emit/partials.cl" as merges with context %}
{% import "emit/ptx.cl" as ptx with context %}

{% block kernels %}
{% if releases %}
{{ ptx.overlap() }}
{% endif %}
typedef struct { index_t head, tile, split, offset; int first_kv_tile, end_kv_tile; } Work;

// In each band of heads late queries go first: under a causal mask they have the most keys.
INLINE Work own_work(TENSORS) {
{% if releases %}
  RELEASE_SUCCESSORS;
{% endif %}
  const uint split = (uint)get_group_id(0) % SPLIT_KV, number = (uint)get_group_id(0) / SPLIT_KV;
{% if is_reversed %}
  // So do late entries of the batch, which may be the late pages of one prompt.
{% endif %}
  const index_t head = {{ "HEADS - 1 - " if is_reversed }}(number / (BAND * QUERY_TILES) * BAND + number % BAND);
  const index_t tile = QUERY_TILES - 1 - number / BAND % QUERY_TILES, offset = causal_offset(ARGUMENTS, head);
  const uint end = (max(key_limit(ARGUMENTS, head, tile * TILE_QUERIES + TILE_QUERIES - 1, offset), (index_t)1) + TILE_KEYS - 1) / TILE_KEYS;
  const uint first = min((uint)(FIRST_KEY(EARLIEST(tile * TILE_QUERIES)) / TILE_KEYS), end - 1);
{% if takes_turns | default(false) %}
  // The splits take turns, so each knows its first keys before the offset has arrived.
  const Work work = {head, tile, split, offset, first + split, end};
{% else %}
  const ulong count = end - first;
  const Work work = {head, tile, split, offset, first + count * split / SPLIT_KV, first + count * (split + 1) / SPLIT_KV};
{% endif %}
  return work;
}

// What a row's accumulators are to be multiplied by.{{ " Nothing yet: the merge does that, from the row's maximum and sum." if merge }}
INLINE float finish_row(TENSORS, index_t batch, index_t query, bool is_first, float row_max, float row_sum) {
{% if merge %}
  if (is_first && query < QUERIES) vstore2((float2)(row_max, row_sum), batch * QUERIES + query, {{ statistics.name }});
  return 1;
{% else %}
  {% if stores_log_sum_exp %}
  if (is_first && query < QUERIES) store_log_sum_exp(ARGUMENTS, batch, query, row_max, row_sum);
  {% endif %}
  return NORMALIZER(row_sum);
{% endif %}
}

{% block run %}{% endblock %}
{% if merge %}

{{ merges.softmax(merge, statistics) }}
{% endif %}
{% endblock %}
