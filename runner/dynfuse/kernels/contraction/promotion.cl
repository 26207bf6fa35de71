{# Tensor cores sum one K tile for a part of a warp's results, and ordinary instructions add that to the accumulators. #}

{% set part_type = "float" if instruction.accumulator.is_float else "int" %}

{% macro define() %}
#define PART_MMAS {{ promotion.columns // 8 }}
{% set has_a_scales, has_b_scales = "a" in promotion.scaled, "b" in promotion.scaled %}
{% if promotion.scaled %}
typedef struct { float a[MMAS_M][2], b[MMAS_N / PART_MMAS]; index_t batch, n, k_tile; } Scales;

INLINE Scales load_scales(TENSORS, WorkTile work, uint k_tile, uint thread) {
  const index_t m = work.m_tile * TILE_M + thread / 32 % WARPS_M * 16 + thread % 32 / 4;
  Scales scales;
  scales.batch = work.batch, scales.k_tile = work.first_k_tile + k_tile;
  scales.n = work.n_tile * TILE_N + thread / 32 / WARPS_M % WARPS_N * MMAS_N * 8;
  UNROLL for (int i = 0; i < MMAS_M; i++)
    UNROLL for (int lower = 0; lower < 2; lower++)
      scales.a[i][lower] = {{ "load_a_scale(ARGUMENTS, work.batch, m + i * WARPS_M * 16 + lower * 8, scales.k_tile)" if has_a_scales else 1 }};
  UNROLL for (int j = 0; j < MMAS_N; j += PART_MMAS)
    scales.b[j / PART_MMAS] = {{ "load_b_scale(ARGUMENTS, work.batch, scales.n + j * 8, scales.k_tile)" if has_b_scales and promotion.shares_b_scale else 1 }};
  return scales;
}

// Adds the four sums that a lane has of block (i, j).
INLINE void promote(float acc[MMAS_M][ACCUMULATORS], int i, int j, {{ part_type }} *part, TENSORS, Scales *scales) {
  UNROLL for (int e = 0; e < 4; e++) {
    float scale = scales->a[i][e / 2] * scales->b[j / PART_MMAS];
  {% if has_b_scales and not promotion.shares_b_scale %}
    const uint column = j / {{ b.run // 2 }} * {{ 4 * b.run }} + get_local_id(0) % 4 * {{ b.run }} + j % {{ b.run // 2 }} * 2 + e % 2;
    scale *= load_b_scale(ARGUMENTS, scales->batch, scales->n + column, scales->k_tile);
  {% endif %}
    acc[i][4 * j + e] = fma((float)part[e], scale, acc[i][4 * j + e]);
  }
}
#define promote(i, j, part) promote(acc, i, j, part, ARGUMENTS, &scales)
{% else %}
#define promote(i, j, part) UNROLL for (int e = 0; e < 4; e++) acc[i][4 * (j) + e] += (part)[e]
{% endif %}

{% endmacro %}

{# Scales are loaded one K tile ahead, so that nothing waits for them. #}
{% macro first_scales() %}
Scales next_scales = load_scales(ARGUMENTS, work, 0, get_local_id(0));
{% endmacro %}

{% macro next_scales() %}
Scales scales = next_scales;
next_scales = load_scales(ARGUMENTS, work, k_tile + 1, get_local_id(0));
{% endmacro %}

{# One K tile. While a warpgroup promotes, another keeps the tensor cores busy.
   A caller's statements run while the last part is multiplied, and include WGMMA_WAIT(0).
   Each part is a new array: if a wgmma overwrites the last one in place, ptxas 13.0 can move reads of that past it. #}
{% macro with_wgmma(buffer, warpgroup) %}
UNROLL for (int i = 0; i < MMAS_M; i++)
  UNROLL for (int first = 0; first < MMAS_N; first += PART_MMAS) {
    const uint from = {{ buffer }} * BUFFER_BYTES, row = i * WARPS_M * 16 + {{ warpgroup }} % (WARPS_M / 4) * 64;
    {{ part_type }} part[PART_MMAS * 4];
    WGMMA_FENCE;
    start_part(part, a_descriptor(shared, from, row, 0), b_descriptor(shared, from + A_BYTES, first * 8, 0));
    UNROLL for (int slice = 1; slice < {{ tiling.tile_k_bytes // 32 }}; slice++)
      wgmma(part, a_descriptor(shared, from, row, slice), b_descriptor(shared, from + A_BYTES, first * 8, slice));
    WGMMA_COMMIT;
    const bool is_last = i == MMAS_M - 1 && first + PART_MMAS == MMAS_N;
    if (!is_last) {
      WGMMA_WAIT(0);
    } else {
      {{ caller() | trim }}
    }
    PIN(part, PART_MMAS * 4);
{% if promotion.scaled %}
    // Without a branch, the assembler starts the next part early in other registers, and spills some.
    uint zero;
    asm volatile("mov.u32 %0, %%ctaid.y;" : "=r"(zero));
    if (is_last || !zero)
{% endif %}
    UNROLL for (int j = 0; j < PART_MMAS; j++) promote(i, first + j, part + 4 * j);
    // Keeps the front end from moving these sums after the next part.
    UNROLL for (int e = 0; e < PART_MMAS * 4; e++) asm volatile("" : "+f"(acc[i][4 * first + e]));
  }
{% endmacro %}

{% macro with_mma() %}
{% set slices = tiling.tile_k_bytes // 32 %}
uint4 a[{{ slices }}][MMAS_M];
UNROLL for (int slice = 0; slice < {{ slices }}; slice++)
  UNROLL for (int i = 0; i < MMAS_M; i++) a[slice][i] = a_fragment(from, i * WARPS_M * 16 + warp_m, slice);
UNROLL for (int j = 0; j < MMAS_N; j += 2) {
  {{ part_type }} parts[MMAS_M][8] = {0};
  UNROLL for (int slice = 0; slice < {{ slices }}; slice++) {
    const uint4 b = b_fragment(from + A_BYTES, warp_n + j * 8, slice);
    UNROLL for (int i = 0; i < MMAS_M; i++) {
      mma(parts[i], a[slice][i], b.lo);
      mma(parts[i] + 4, a[slice][i], b.hi);
    }
  }
  UNROLL for (int i = 0; i < MMAS_M; i++)
    UNROLL for (int right = 0; right < 2; right++) promote(i, j + right, parts[i] + 4 * right);
}
{% endmacro %}
