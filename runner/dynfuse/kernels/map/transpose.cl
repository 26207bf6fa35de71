{% extends "emit/base.cl" %}
{% block kernels %}
#define SLOW_TILES ((SLOW + TILE - 1) / TILE)
#define FAST_TILES ((FAST + TILE - 1) / TILE)

KERNEL(run) {
  // The extra column puts a tile's column in different banks.
{% for kind in kinds %}
  local {{ kind }} tile{{ loop.index0 }}[TILE][TILE + 1];
{% endfor %}
  const index_t group = get_group_id(0), outer = group / (SLOW_TILES * FAST_TILES);
  const index_t slow = group / FAST_TILES % SLOW_TILES * TILE, fast = group % FAST_TILES * TILE;

  UNROLL for (int round = 0; round < TILE * TILE / THREADS; round++) {
    const uint element = round * THREADS + get_local_id(0);
    const index_t s = element % TILE, f = element / TILE;
{% for kind in kinds %}
    tile{{ loop.index0 }}[f][s] = load{{ loop.index0 }}(ARGUMENTS, outer, min(slow + s, (index_t)SLOW - 1), min(fast + f, (index_t)FAST - 1));
{% endfor %}
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  UNROLL for (int round = 0; round < TILE * TILE / THREADS; round++) {
    const uint element = round * THREADS + get_local_id(0);
    const index_t s = element / TILE, f = element % TILE;
    if (slow + s < SLOW && fast + f < FAST)
      compute(ARGUMENTS, outer, slow + s, fast + f{% for kind in kinds %}, tile{{ loop.index0 }}[f][s]{% endfor %});
  }
}
{% endblock %}
