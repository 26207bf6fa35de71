{# What the two tensor-core main loops have in common. A work tile is a tile of the result, or with split-K a part of its sum.

                   TILE_N              Warp (i, j) of WARPS_M by WARPS_N accumulates MMAS_M by MMAS_N blocks of 16 by 8.
               +--------------+        Its blocks along N are adjacent; along M, the warps take turns.
       k tile  |      B       |
               +--------------+        A K tile of A and one of B fill a buffer in local memory, and there are
     +-----+   +------+-------+        PIPELINE_DEPTH buffers, so copies run ahead of the products.
     |  A  |   | 0, 0 | 0, 1  |
     |     |   | 1, 0 | 1, 1  | TILE_M
     +-----+   +------+-------+
#}
{% extends "emit/base.cl" %}
{% import "contraction/promotion.cl" as promotions with context %}
{% import "emit/ptx.cl" as ptx with context %}
{% import "emit/column_sums.cl" as sums with context %}
{% import "emit/partials.cl" as merges with context %}
{% import "emit/tiles.cl" as tiles with context %}

{% block instructions %}
{{ ptx.shuffle() if b.run < hooks.run or hooks.reduced_columns or hooks.column_sums or target.emulated }}
{{- ptx.arrival() if partials }}
{{ ptx.work_item() }}
{{ ptx.mbarriers() if CONSUMERS }}
{{- ptx.copies(tiling.copies_through_l1, [a, b]) }}
{% if prefetches %}
{{ ptx.prefetches() }}
{% endif %}
{% if is_hopper %}
{{ ptx.wgmma_ordering("f" if instruction.accumulator.is_float else "r") }}
{% if promotion %}
{% set part = {"mn": promotion.columns, "transposed": false} %}
{{ ptx.wgmma("start_part", instruction.a, a, part, overwrites=true, b_type=instruction.b) }}
{% endif %}
{{ ptx.wgmma("wgmma", instruction.a, a, part | default(b), b_type=instruction.b) }}
{% else %}
{% for transposed in [a.transposed, b.transposed] | unique %}
{{ ptx.load_matrices(transposed) }}
{% endfor %}
{{ ptx.mma(instruction.a, instruction.b) }}
{% endif %}
{% endblock %}

{% block kernels %}
{{ tiles.define(a) }}
{{ tiles.define(b) }}
#define BUFFER_BYTES (A_BYTES + B_BYTES)
#define ACCUMULATORS (MMAS_N * 4)
#define GROUP_M {{ 1 if runs_along_n else 16 if TILE_N >= 2 * TILE_M else 8 }}

typedef struct { index_t batch, m_tile, n_tile, first_k_tile; } WorkTile;

// Work tiles run down bands of GROUP_M tiles, so those that run together find their operands in the L2 cache.
INLINE WorkTile work_tile({{ "TENSORS, " if is_ranged }}uint number) {
{% if has_splits_apart %}
  // Neighbours take the same part of K, and so read the same operands together.
  number = number % (BATCHES * TILES_M * TILES_N) * SPLIT_K + number / (BATCHES * TILES_M * TILES_N);
{% endif %}
  const uint tile = number / SPLIT_K{{ "" if is_ranged and BATCHES == 1 else " % (TILES_M * TILES_N)" }};
  const uint top = tile / (GROUP_M * TILES_N) * GROUP_M, within = tile % (GROUP_M * TILES_N);
  const uint height = TILES_M % GROUP_M ? min((uint)GROUP_M, TILES_M - top) : GROUP_M;
  const WorkTile work = {number / SPLIT_K / (TILES_M * TILES_N), top + within % height, within / height, number % SPLIT_K * K_TILES};
  return work;
}
{% if is_ranged %}
#define work_tile(number) work_tile(ARGUMENTS, number)
{% endif %}
#define IS_WORK(number) ((number) < WORK_TILES{{ " && needed_rows(ARGUMENTS, work_tile(number).batch)" if skips_batches }})

{% if TAPS is defined %}
// Only the K tiles of the taps that a batch has are counted, and copied.
INLINE uint count_k_tiles(TENSORS, index_t batch) {
  uint taps = 0;
  UNROLL for (uint tap = 0; tap < TAPS; tap++) taps += has_tap(ARGUMENTS, batch, tap);
  return max(taps, 1u) * TAP_K_TILES;
}

{% endif %}
INLINE void copy_k_tile(TENSORS, local uint4 *shared, uint buffer, WorkTile work, uint k_tile, uint thread) {
{% if TAPS is defined %}
  UNROLL for (uint tap = 0; tap < TAPS - 1; tap++)
    if (k_tile >= tap * TAP_K_TILES && !has_tap(ARGUMENTS, work.batch, tap)) k_tile += TAP_K_TILES;
{% endif %}
  fill_a(ARGUMENTS, shared, buffer * BUFFER_BYTES, work.batch, work.m_tile, work.first_k_tile + k_tile, thread);
  fill_b(ARGUMENTS, shared, buffer * BUFFER_BYTES + A_BYTES, work.batch, work.n_tile, work.first_k_tile + k_tile, thread);
}

INLINE void clear({{ sum_type }} acc[MMAS_M][ACCUMULATORS]) {
  UNROLL for (int i = 0; i < MMAS_M; i++) {
    UNROLL for (int e = 0; e < ACCUMULATORS; e++) acc[i][e] = 0;
{% if is_hopper and not promotion %}
    PIN(acc[i], ACCUMULATORS);
{% endif %}
  }
}

{% if promotion %}
{{ promotions.define() -}}
{% elif is_hopper %}
INLINE void start_wgmmas({{ sum_type }} acc[MMAS_M][ACCUMULATORS], local uint4 *shared, uint buffer, uint warpgroup) {
  WGMMA_FENCE;
  UNROLL for (int slice = 0; slice < {{ tiling.tile_k_bytes // 32 }}; slice++)
    UNROLL for (int i = 0; i < MMAS_M; i++)
      wgmma(acc[i], a_descriptor(shared, buffer * BUFFER_BYTES, i * WARPS_M * 16 + warpgroup % (WARPS_M / 4) * 64, slice),
            b_descriptor(shared, buffer * BUFFER_BYTES + A_BYTES, 0, slice));
  WGMMA_COMMIT;
}

INLINE void finish_wgmmas({{ sum_type }} acc[MMAS_M][ACCUMULATORS]) {
  WGMMA_WAIT(0);
  UNROLL for (int i = 0; i < MMAS_M; i++) PIN(acc[i], ACCUMULATORS);
}

{% endif %}
{% if tiling.stores_along_m or hooks.column_sums %}
{{ sums.define() if hooks.column_sums else tiles.staging() -}}
{% if CONSUMERS %}
#define SYNC_WARPS_M asm volatile("bar.sync %0, %1;" :: "r"(3 + thread / (WARPS_M * 32)), "n"(WARPS_M * 32) : "memory")
{% else %}
#define SYNC_WARPS_M barrier(CLK_LOCAL_MEM_FENCE)
{% endif %}
{% endif %}
INLINE void store_tile(TENSORS, {{ sum_type }} acc[MMAS_M][ACCUMULATORS], WorkTile work{{ ", local float8 *staged" if hooks.staged_bytes }}{{ ", local uint *exchange" if target.emulated }}) {
  const uint thread = work_item(), lane = thread % 32, warp = thread / 32;
  const index_t batch = {{ "work.first_k_tile / K_TILES * BATCHES + " if merge }}work.batch, first_m = work.m_tile * TILE_M + warp % WARPS_M * 16 + lane / 4;
  const index_t first_n = work.n_tile * TILE_N + warp / WARPS_M % WARPS_N * MMAS_N * 8;
{% if hooks.column_sums %}
  {{ sums.store_and_sum(hooks.column_sums, b.run == hooks.run) | trim | indent(2) }}
{% else %}
{% if hooks.reduced_columns %}
  const int runs = {{ hooks.reduced_runs }};
  UNROLL for (int run = 0; run < runs; run++)
    UNROLL for (int i = 0; i < MMAS_M; i++)
      {{ tiles.reduce_rows("acc[i] + run * %d" % (hooks.reduced_columns // 2), "first_m + i * WARPS_M * 16", "work.n_tile * runs + run", hooks.reduced_columns, b.run == hooks.run) | trim | indent(6) }}
{% endif %}
{% set is_interleaved = b.run == hooks.run or hooks.reduced_columns %}
  UNROLL for (int j = 0; j < MMAS_N; j += {{ hooks.staged_rows[0] // 8 if hooks.staged_rows else [hooks.run // 2, 4] | max }})
{% if tiling.stores_along_m %}
    UNROLL for (int i = 0; i < MMAS_M; i++) {
      {{ tiles.store_along_m("acc[i] + 4 * j", "work.m_tile * TILE_M + i * WARPS_M * 16 + row", "first_n + j * 8", is_interleaved, hooks.width, type=sum_type) | trim | indent(6) }}
    }
{% else %}
    UNROLL for (int i = 0; i < MMAS_M; i++)
      UNROLL for (int lower = 0; lower < 2; lower++) {
        const index_t m = first_m + i * WARPS_M * 16 + lower * 8;
  {% if hooks.staged_rows %}
        {{ tiles.store_staged_rows("acc[i] + 4 * j", "m", "first_n + j * 8", is_interleaved, hooks.width, *hooks.staged_rows, type=sum_type) | trim | indent(8) }}
  {% else %}
        {{ tiles.store_columns("acc[i] + 4 * j", "m", "first_n + j * 8", is_interleaved, hooks.width, run=hooks.run, type=sum_type) | trim | indent(8) }}
  {% endif %}
      }
{% endif %}
{% endif %}
}

{% if tiling.repacks %}
KERNEL(repack) { repack_chunk(ARGUMENTS, get_global_id(0)); }

{% endif %}
{% block run %}{% endblock %}
{% if merge %}

{{ merges.sums(merge, sum_type) }}
{% endif %}
{% endblock %}
