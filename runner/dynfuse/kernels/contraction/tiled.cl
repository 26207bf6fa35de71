{% extends "emit/base.cl" %}
{% import "emit/ptx.cl" as ptx with context %}
{% import "emit/partials.cl" as merges with context %}
{% import "emit/tiles.cl" as tiles with context %}

{% block instructions %}{{ ptx.work_item() if target.has_ptx }}{% endblock %}

{# An operand's next K tile goes to registers while this one is multiplied, and then to local memory, MN-major. #}
{% macro define_copies(name, size) %}
{% set count = name | upper ~ "_VECTORS" %}
#define {{ count }} ({{ size }} * TILE_K / 4)
INLINE void prefetch_{{ name }}(TENSORS, {{ type }}4 *registers, index_t batch, index_t mn_tile, index_t k_tile) {
  UNROLL for (int first = 0; first < {{ count }}; first += THREADS) {
    {# Both are powers of two. NVIDIA's compiler would miscompile the divisions below if the whole sum were wrapped. #}
    const uint vector = first + get_local_id(0) % ({{ count }} < THREADS ? {{ count }} : THREADS);
  {% if is_mn_major[name] %}
    registers[first / THREADS] = load_{{ name }}(ARGUMENTS, batch, mn_tile, k_tile, vector % ({{ size }} / 4), vector / ({{ size }} / 4));
  {% else %}
    registers[first / THREADS] = load_{{ name }}(ARGUMENTS, batch, mn_tile, k_tile, vector / (TILE_K / 4), vector % (TILE_K / 4));
  {% endif %}
  }
}

INLINE void fill_{{ name }}(local {{ type }}4 (*tile)[{{ size }} / 4 + 1], const {{ type }}4 *registers) {
  UNROLL for (int first = 0; first < {{ count }}; first += THREADS) {
    const uint vector = first + get_local_id(0) % THREADS;
    const {{ type }}4 values = registers[first / THREADS];
    if (vector >= {{ count }}) break;
  {% if is_mn_major[name] %}
    tile[vector / ({{ size }} / 4)][vector % ({{ size }} / 4)] = values;
  {% else %}
    {% for lane in range(4) %}
    ((local {{ type }} *)tile[vector % (TILE_K / 4) * 4 + {{ lane }}])[vector / (TILE_K / 4)] = values.s{{ lane }};
    {% endfor %}
  {% endif %}
  }
}
{% endmacro %}

{% block kernels %}
{{ define_copies("a", "TILE_M") }}
{{ define_copies("b", "TILE_N") }}
#define THREADS_M (TILE_M / THREAD_M)
#define THREADS_N (TILE_N / THREAD_N)

INLINE void read_fragment({{ type }} *fragment, int count, local const {{ type }}4 *vectors, int stride) {
  UNROLL for (int i = 0; i < count; i += 4) {
    const {{ type }}4 vector = vectors[i / 4 * stride];
    fragment[i] = vector.s0, fragment[i + 1] = vector.s1, fragment[i + 2] = vector.s2, fragment[i + 3] = vector.s3;
  }
}

INLINE void store_results(TENSORS, int m, int n, {{ type }}4 result) {
  const index_t tile = get_group_id(0), batch = tile / (TILES_M * TILES_N);
  const index_t first_m = tile / TILES_N % TILES_M * TILE_M, first_n = tile % TILES_N * TILE_N;
  {{ tiles.store_vector("result", 4, width, "first_m + m", "first_n + n") | trim | indent(2) }}
}

KERNEL(run) {
  local {{ type }}4 a_tiles[2][TILE_K][TILE_M / 4 + 1], b_tiles[2][TILE_K][TILE_N / 4 + 1];
{% if target.has_ptx %}
  RESIDENT({{ resident_groups }});
{% endif %}
  const index_t tile = get_group_id(0) % TILES, split = get_group_id(0) / TILES;
  const index_t batch = tile / (TILES_M * TILES_N), m_tile = tile / TILES_N % TILES_M, n_tile = tile % TILES_N;
{% if skips_rows %}
  if (m_tile * TILE_M >= needed_rows(ARGUMENTS, batch)) return;
{% endif %}
  // 32 neighbours zigzag over 4 by 8 threads, so they read few distinct values. A thread's results are 4x4 pieces spread over the tile.
  const uint thread = get_local_id(0);
  const uint y = thread / 16 * 2 % THREADS_M + thread % 2, x = thread / (8 * THREADS_M) * 8 + thread / 2 % 8;

  {{ type }} acc[THREAD_M][THREAD_N];
  UNROLL for (int i = 0; i < THREAD_M; i++)
    UNROLL for (int j = 0; j < THREAD_N; j++) acc[i][j] = 0;
  {{ type }}4 next_a[(A_VECTORS + THREADS - 1) / THREADS], next_b[(B_VECTORS + THREADS - 1) / THREADS];
  {{ type }} a[2][THREAD_M], b[2][THREAD_N];
  prefetch_a(ARGUMENTS, next_a, batch, m_tile, split * K_TILES);
  prefetch_b(ARGUMENTS, next_b, batch, n_tile, split * K_TILES);
  fill_a(a_tiles[0], next_a);
  fill_b(b_tiles[0], next_b);
  barrier(CLK_LOCAL_MEM_FENCE);
  read_fragment(a[0], THREAD_M, a_tiles[0][0] + y, THREADS_M);
  read_fragment(b[0], THREAD_N, b_tiles[0][0] + x, THREADS_N);

  // Fragments are read one k ahead of their use, so that no multiplication waits for memory or for the barrier.
  _Pragma("unroll 1") for (int k_tile = 0; k_tile < K_TILES; k_tile++) {
    const index_t next = split * K_TILES + min(k_tile + 1, K_TILES - 1);
    prefetch_a(ARGUMENTS, next_a, batch, m_tile, next);
    prefetch_b(ARGUMENTS, next_b, batch, n_tile, next);
    UNROLL for (int k = 0; k < TILE_K; k++) {
      const int ahead = (k + 1) % TILE_K, buffer = (k_tile + (ahead == 0)) & 1;
      if (ahead == 0) {
        fill_a(a_tiles[buffer], next_a);
        fill_b(b_tiles[buffer], next_b);
        barrier(CLK_LOCAL_MEM_FENCE);
      }
      read_fragment(a[ahead % 2], THREAD_M, a_tiles[buffer][ahead] + y, THREADS_M);
      read_fragment(b[ahead % 2], THREAD_N, b_tiles[buffer][ahead] + x, THREADS_N);
      // Back and forth, so that each multiplication reuses an operand register of the one before.
      UNROLL for (int j = 0; j < THREAD_N; j++)
        UNROLL for (int turn = 0; turn < THREAD_M; turn++) {
          const int i = j % 2 ? THREAD_M - 1 - turn : turn;
          acc[i][j] = multiply_add(a[k % 2][i], b[k % 2][j], acc[i][j]);
        }
    }
  }

  UNROLL for (int i = 0; i < THREAD_M; i++)
    UNROLL for (int j = 0; j < THREAD_N; j += 4) {
      const int m = (i / 4 * THREADS_M + y) * 4 + i % 4, n = (j / 4 * THREADS_N + x) * 4;
      const {{ type }}4 result = ({{ type }}4)(acc[i][j], acc[i][j + 1], acc[i][j + 2], acc[i][j + 3]);
      store_results(ARGUMENTS, m, n, result);
    }
}
{% if merge %}

{{ merges.sums(merge, type) }}
{% endif %}
{% endblock %}
