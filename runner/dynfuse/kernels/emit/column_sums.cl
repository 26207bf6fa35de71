{# Sums down a product's columns, over runs of 64 rows. A lane adds its two rows, a warp its 16, and four warps meet in local memory. #}
{% import "emit/tiles.cl" as tiles with context %}

{% macro define() %}
// Eight lanes have terms for the same 8 columns. In each round a lane passes on half of its columns, and ends with the sum of one.
INLINE float sum_over_rows(float8 terms, uint lane{{ ", local uint *exchange" if target.emulated }}) {
  float own[8] = { {%- for each in range(8) %}terms.s{{ each }}{{ ", " if not loop.last }}{% endfor -%} };
  UNROLL for (int kept = 4; kept; kept /= 2)
    UNROLL for (int e = 0; e < kept; e++) {
      const bool is_upper = lane & kept * 4;
      const float first = own[e], second = own[e + kept];
      own[e] = (is_upper ? second : first) + shuffle_xor(is_upper ? first : second, kept * 4);
    }
  return own[0];
}

{% endmacro %}

{# The body of `store_tile`, for an epilogue with `count` sums. #}
{% macro store_and_sum(count, is_interleaved) %}
float totals[{{ count }}][MMAS_M][MMAS_N / 4];
UNROLL for (int j = 0; j < MMAS_N; j += 4) {
  float8 results[MMAS_M * 2], terms[MMAS_M * {{ count }}];
  UNROLL for (int i = 0; i < MMAS_M; i++)
    UNROLL for (int lower = 0; lower < 2; lower++) {
      {{ tiles.adjacent_columns("acc[i] + 4 * j", is_interleaved) | trim | indent(6) }}
      results[2 * i + lower] = (float8)(pairs[0], pairs[1], pairs[2], pairs[3]);
    }
  epilogue(ARGUMENTS, batch, first_m, first_n / 8 + j + lane % 4, results, terms);
  UNROLL for (int i = 0; i < MMAS_M; i++)
    UNROLL for (int sum = 0; sum < {{ count }}; sum++)
      totals[sum][i][j / 4] = sum_over_rows(terms[i * {{ count }} + sum], lane{{ ", exchange" if target.emulated }});
}
// A line for each 16 rows of the tile.
const uint sharing = WARPS_M * WARPS_N * 32, results = TILE_M / 64 * TILE_N;
local float *lines = (local float *)staged + thread / sharing * 4 * results;
{% for sum in range(count) %}
SYNC_WARPS_M;
UNROLL for (int i = 0; i < MMAS_M; i++)
  UNROLL for (int j = 0; j < MMAS_N; j += 4)
    lines[(i * WARPS_M + warp % WARPS_M) * TILE_N + (warp / WARPS_M % WARPS_N * MMAS_N + j + lane % 4) * 8 + lane / 4] = totals[{{ sum }}][i][j / 4];
SYNC_WARPS_M;
UNROLL for (uint first = 0; first < results; first += sharing) {
  const uint at = first + thread % sharing, run = at / TILE_N, column = at % TILE_N;
  local const float *own = lines + run * 4 * TILE_N + column;
  if (at < results)
    store_sum{{ sum }}(ARGUMENTS, batch, work.m_tile * (TILE_M / 64) + run, work.n_tile * TILE_N + column, (own[0] + own[TILE_N]) + (own[2 * TILE_N] + own[3 * TILE_N]));
}
{% endfor %}
{% endmacro %}
