{% extends "emit/base.cl" %}
{% block kernels %}
#define SLOW_TILES ((SLOW + TILE_SLOW - 1) / TILE_SLOW)
#define FAST_TILES ((FAST + TILE_FAST - 1) / TILE_FAST)

// The last tile of an axis overlaps its neighbour, and so does the last vector of a tile.
{% set rows = "TILE_FAST" if TILE_FAST is number else tiling.tile_fast %}
{% set pitch = "TILE_SLOW" if TILE_SLOW is number else tiling.tile %}
KERNEL(run) {
{% for kind in kinds %}
  {{ kind }} tile{{ loop.index0 }}[{{ rows }}][{{ pitch }}];
{% endfor %}
  const index_t group = get_group_id(0), outer = group / (SLOW_TILES * FAST_TILES);
  const index_t slow = min(group / FAST_TILES % SLOW_TILES * TILE_SLOW, (index_t)(SLOW - TILE_SLOW));
  const index_t fast = min(group % FAST_TILES * TILE_FAST, (index_t)(FAST - TILE_FAST));

  for (int f = 0; f < TILE_FAST; f++)
    for (int start = 0; start < TILE_SLOW; start += LOAD_WIDTH) {
      const int s = min(start, TILE_SLOW - LOAD_WIDTH);
{% for kind in kinds %}
      vstore{{ LOAD_WIDTH }}(load{{ loop.index0 }}(ARGUMENTS, outer, slow + s, fast + f), 0, &tile{{ loop.index0 }}[f][s]);
{% endfor %}
    }
  for (int next = 0; next < TILE_SLOW; next += 4)
    for (int start = 0; start < TILE_FAST; start += STORE_WIDTH) {
      const int s = min(next, TILE_SLOW - 4), f = min(start, TILE_FAST - STORE_WIDTH);
{% for kind in kinds %}
{% set tile, vector = "tile%d" % loop.index0, vector_of(kind, STORE_WIDTH) %}
      {{ vector }} {{ tile }}_columns[4];
{% if readers %}
      {{ readers[loop.index0] }}(&{{ tile }}[f][s], {{ pitch }}, {{ tile }}_columns);
{% else %}
      for (int j = 0; j < 4; j++) {{ tile }}_columns[j] = ({{ vector }})({% for lane in range(STORE_WIDTH) %}{{ tile }}[f + {{ lane }}][s + j]{{ ", " if not loop.last }}{% endfor %});
{% endif %}
{% endfor %}
      _Pragma("unroll 1") for (int j = 0; j < 4; j++)
        compute(ARGUMENTS, outer, slow + s + j, fast + f{% for kind in kinds %}, tile{{ loop.index0 }}_columns[j]{% endfor %});
    }
}
{% endblock %}
