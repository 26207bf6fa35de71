{# Lavin and Gray's "Fast Algorithms for Convolutional Neural Networks". Along one axis, two results of three taps g
   on four pixels d take four products:

     m0 = (d0 - d2) g0    m1 = (d1 + d2) (g0 + g1 + g2) / 2    m2 = (d2 - d1) (g0 - g1 + g2) / 2    m3 = (d3 - d1) g2
     y0 = m0 + m1 + m2    y1 = m1 - m2 + m3

   Along both there are 16 places, and each is a matrix product of M patches by N outputs, summed over the channels.

   Where a tap is zero, its pixel only cancels out, and leaves its rounding error in a result that must not depend on it.
   So a block of weights with such a tap is multiplied plainly. Those products go to the four corner places, since m0
   and m3 each reach one result unchanged. #}
{% extends "emit/base.cl" %}
{% import "emit/cpu.cl" as cpu with context %}

{% block kernels %}
#define PANEL (MICRO_VECTORS * 16)
#define B(k, j) vload16(j, panel + (k) * PANEL)
{{ cpu.prefetch(2) }}

INLINE void mix_pixels(float16 *d, int step) {
  const float16 d0 = d[0], d1 = d[step], d2 = d[2 * step], d3 = d[3 * step];
  d[0] = d0 - d2, d[step] = d1 + d2, d[2 * step] = d2 - d1, d[3 * step] = d3 - d1;
}

INLINE void mix_products(float16 *m, int step) {
  m[0] = m[0] + m[step] + m[2 * step], m[step] = m[step] - m[2 * step] + m[3 * step];
}

// The differences would turn an infinity into NaN, and may overflow where the plain sum doesn't.
INLINE void convolve_plainly(TENSORS, index_t batch, index_t patch, index_t n_vector, float16 *results) {
  results[0] = results[1] = results[4] = results[5] = 0;
  _Pragma("unroll 1") for (int vector = 0; vector < CHANNELS / 16; vector++) {
    float16 window[16];
    float pixels[16][16];
    load_window(ARGUMENTS, batch, patch, vector, window);
    UNROLL for (int place = 0; place < 16; place++) vstore16(window[place], 0, pixels[place]);
    _Pragma("unroll 1") for (int step = 0; step < 9 * 16; step++) {
      const int tap = step / 16, lane = step % 16;
      const float16 b = load_b(ARGUMENTS, batch, n_vector, tap * CHANNELS + vector * 16 + lane);
      UNROLL for (int i = 0; i < 4; i++) {
        const int own = i / 2 * 4 + i % 2;
        results[own] = multiply_add((float16)pixels[own + tap / 3 * 4 + tap % 3][lane], b, results[own]);
      }
    }
  }
}

INLINE bool has_zero_taps(TENSORS, index_t batch, index_t n_tile, int k_tile) {
  global const uint *flags = (global const uint *)find_zero_taps(ARGUMENTS, batch, n_tile, k_tile);
  uint16 found = 0;
  for (int vector = 0; vector < TILE_N * TILE_K / 64; vector++) found |= vload16(vector, flags);
  return any(found != 0);
}

KERNEL(run) {
  const index_t tile = get_group_id(0), batch = tile / (TILES_M * TILES_N), n_tile = tile / TILES_M % TILES_N;
  const index_t first_m = tile % TILES_M * TILE_M, first_n = n_tile * TILE_N;
  const int rows = min(M - first_m, (index_t)TILE_M), columns = min(N - first_n, (index_t)TILE_N);
  // The padding keeps the 16 places out of one another's cache sets.
  float mixed[16][TILE_M * TILE_K + 16] __attribute__((aligned(64)));
  float products[16][TILE_M * TILE_N + 16] __attribute__((aligned(64)));
  global const float *weights = find_weights(ARGUMENTS, batch, n_tile);

  for (int k_tile = 0; k_tile < CHANNELS / TILE_K; k_tile++) {
    const bool is_plain = has_zero_taps(ARGUMENTS, batch, n_tile, k_tile);
    for (int m = 0; m < rows; m++)
      _Pragma("unroll 1") for (int vector = 0; vector < TILE_K / 16; vector++) {
        float16 window[16];
        load_window(ARGUMENTS, batch, first_m + m, k_tile * (TILE_K / 16) + vector, window);
        if (!is_plain) {
          UNROLL for (int i = 0; i < 4; i++) mix_pixels(window + i, 4);
          UNROLL for (int i = 0; i < 4; i++) mix_pixels(window + 4 * i, 1);
        }
        UNROLL for (int place = 0; place < 16; place++) vstore16(window[place], vector, mixed[place] + m * TILE_K);
      }

    if (is_plain) {
      _Pragma("unroll 1") for (int place = 0; place < 16 && k_tile == 0; place++)
        for (int vector = 0; vector < rows * TILE_N / 16; vector++) vstore16((float16)0, vector, products[place]);
      _Pragma("unroll 1") for (int n = 0; n < columns; n += PANEL)
        _Pragma("unroll 1") for (int tap = 0; tap < 9; tap++) {
          float16 panel[TILE_K][MICRO_VECTORS];
          _Pragma("unroll 1") for (int j = 0; j < MICRO_VECTORS; j++)
            _Pragma("unroll 1") for (int k = 0; k < TILE_K; k++)
              panel[k][j] = load_b(ARGUMENTS, batch, min((first_n + n) / 16 + j, (index_t)(N / 16 - 1)), tap * CHANNELS + k_tile * TILE_K + k);
          _Pragma("unroll 1") for (int result = 0; result < 4; result++) {
            const int own = result / 2 * 4 + result % 2;
            const float *a = mixed[own + tap / 3 * 4 + tap % 3];
            {{ cpu.microkernels("float", "products[3 * own] + (m + i) * TILE_N + n", false, "true") | indent(12) }}
          }
        }
      continue;
    }
    _Pragma("unroll 1") for (int place = 0; place < 16; place++)
      _Pragma("unroll 1") for (int n = 0; n < columns; n += PANEL) {
        global const float *panel = weights + ((k_tile * 16 + place) * TILE_N + n) * TILE_K;
        global const float *next_panel = panel + TILE_K * PANEL;
        const float *a = mixed[place];
        {{ cpu.microkernels("float", "products[place] + (m + i) * TILE_N + n", true) | indent(8) }}
      }
  }

  for (int m = 0; m < rows; m++) {
    const index_t patch = first_m + m, across = (COLUMNS + 1) / 2, down = (ROWS + 1) / 2;
    const index_t image = patch / (across * down), top = patch / across % down * 2, left = patch % across * 2;
    _Pragma("unroll 1") for (int vector = 0; vector < columns / 16; vector++) {
      float16 results[16];
      UNROLL for (int place = 0; place < 16; place++) results[place] = vload16(vector, products[place] + m * TILE_N);
      UNROLL for (int i = 0; i < 4; i++) mix_products(results + i, 4);
      UNROLL for (int i = 0; i < 2; i++) mix_products(results + 4 * i, 1);
      if (!all(fabs(results[0] + results[1] + results[4] + results[5]) < INFINITY))
        convolve_plainly(ARGUMENTS, batch, patch, first_n / 16 + vector, results);
      UNROLL for (int y = 0; y < 2; y++)
        UNROLL for (int x = 0; x < 2; x++)
          if (top + y < ROWS && left + x < COLUMNS)
            epilogue(ARGUMENTS, batch, (image * ROWS + top + y) * COLUMNS + left + x, first_n / 16 + vector, results[4 * y + x]);
    }
  }
}
{% endblock %}
