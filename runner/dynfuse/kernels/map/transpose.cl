{% extends "emit/base.cl" %}
{% block kernels %}
#define SLOW_TILES ((SLOW + TILE_SLOW - 1) / TILE_SLOW)
#define FAST_TILES ((FAST + TILE_FAST - 1) / TILE_FAST)
#define LOADS_PER_ROW (TILE_SLOW / LOAD_WIDTH)
#define STORES_PER_ROW (TILE_FAST / STORE_WIDTH)
#define LOADS (LOADS_PER_ROW * TILE_FAST)
#define STORES (STORES_PER_ROW * TILE_SLOW)
#define LOAD_ROUNDS ((LOADS + THREADS - 1) / THREADS)
// A work-item's place in a round. If the rows divide the work-group, its column is the same in every round.
#define COLUMN(count) ((thread + round * THREADS % count) % count)
#define ROW(count) ((thread + round * THREADS % count) / count + round * THREADS / count)
// Where an element is in a tile. The padding spreads a warp's accesses over the banks.
#define PLACE(s, f) (((f) + (f) / 32 * FAST_SKEW) * PITCH + (s) + (s) / 32 * SLOW_SKEW)

KERNEL(run) {
{% for kind in kinds %}
  local {{ kind }} tile{{ loop.index0 }}[ROWS * PITCH];
  {{ vector_of(kind, LOAD_WIDTH) }} loaded{{ loop.index0 }}[LOAD_ROUNDS];
{% endfor %}
  const index_t group = get_group_id(0), outer = group / (SLOW_TILES * FAST_TILES);
  const uint thread = get_local_id(0);
  // The tiles along the shorter axis run together, since they share cache lines.
{% if is_slow_shorter %}
  const index_t slow_tile = group % SLOW_TILES, fast_tile = group / SLOW_TILES % FAST_TILES;
{% else %}
  const index_t fast_tile = group % FAST_TILES, slow_tile = group / FAST_TILES % SLOW_TILES;
{% endif %}

  // Beyond the edges the last vector is loaded again, so that all the loads are in flight with no branch.
  UNROLL for (int round = 0; round < LOAD_ROUNDS; round++) {
    const uint vector = COLUMN(LOADS_PER_ROW), f = ROW(LOADS_PER_ROW);
    const index_t slow = slow_tile * LOADS_PER_ROW + vector, fast = fast_tile * TILE_FAST + f;
{% for kind in kinds %}
    loaded{{ loop.index0 }}[round] = load{{ loop.index0 }}(ARGUMENTS, outer, min(slow, (index_t)(SLOW / LOAD_WIDTH - 1)), min(fast, (index_t)(FAST - 1)));
{% endfor %}
  }
  UNROLL for (int round = 0; round < LOAD_ROUNDS; round++) {
    const uint vector = COLUMN(LOADS_PER_ROW), f = ROW(LOADS_PER_ROW);
    if (LOADS % THREADS && f >= TILE_FAST) continue;
    const uint first = PLACE(vector * LOAD_WIDTH, f);
{% for kind in kinds %}
{% set tile = loop.index0 %}
{% for lane in range(LOAD_WIDTH) %}
    tile{{ tile }}[first + {{ lane }}] = {{ component("loaded%d[round]" % tile, lane, LOAD_WIDTH) }};
{% endfor %}
{% endfor %}
  }
  barrier(CLK_LOCAL_MEM_FENCE);

  UNROLL for (int round = 0; round < (STORES + THREADS - 1) / THREADS; round++) {
    const uint vector = COLUMN(STORES_PER_ROW), s = ROW(STORES_PER_ROW);
    const index_t slow = slow_tile * TILE_SLOW + s, fast = fast_tile * STORES_PER_ROW + vector;
    if ((STORES % THREADS && s >= TILE_SLOW) || (SLOW % TILE_SLOW && slow >= SLOW)) continue;
    if (FAST % TILE_FAST && fast >= FAST / STORE_WIDTH) continue;
    const uint first = PLACE(s, vector * STORE_WIDTH);
    compute(ARGUMENTS, outer, slow, fast{% for kind in kinds %}{% set tile = loop.index0 %},
      ({{ vector_of(kind, STORE_WIDTH) }})({% for lane in range(STORE_WIDTH) %}tile{{ tile }}[first + {{ lane }} * PITCH]{{ ", " if not loop.last }}{% endfor %}){% endfor %});
  }
}
{% endblock %}
