{# Lavin and Gray's "Fast Algorithms for Convolutional Neural Networks". Along one axis, two results of three taps g
   on four pixels d take four products:

     m0 = (d0 - d2) g0    m1 = (d1 + d2) (g0 + g1 + g2) / 2    m2 = (d2 - d1) (g0 - g1 + g2) / 2    m3 = (d3 - d1) g2
     y0 = m0 + m1 + m2    y1 = m1 - m2 + m3

   Two more taps take three more terms, which go to the places of m0, m1 and m3:

     m0 += (d3 - d4) g3    m1 += d4 (g3 + g4)    m3 += (d5 - d4) g4

   Along two axes, each pair of terms is a matrix product of M patches by N outputs, summed over the channels.

   Where a tap is zero, its pixel only cancels out, and leaves its rounding error in a result that must not depend on it.
   So a block of weights with such a tap is multiplied plainly. Those products go to the corner places, since m0
   and m3 each reach one result unchanged. Integers have no rounding errors, and need none of that. #}
{% extends "emit/base.cl" %}
{% import "emit/cpu.cl" as cpu with context %}
{% import "contraction/cpu_convolution.cl" as convolution with context %}

{% block kernels %}
{% set is_float = type == "float" %}
#define PANEL (MICRO_VECTORS * 16)
#define B(k, j) vload16(j, panel + (k) * PANEL)
{% for name, axis in (("Y", y), ("X", x)) %}
{% for field, value in axis.items() %}
#define {{ name }}_{{ field | upper }} {{ value }}
{% endfor %}
{% endfor %}
#define TERMS (Y_TERMS * X_TERMS)
#define PLACES (Y_PLACES * X_PLACES)
{{ cpu.prefetch(2) }}

{{ convolution.store_line(epilogue) }}

{% if is_float %}
#define PLUS(a, b) ((a) + (b))
#define MINUS(a, b) ((a) - (b))
typedef float16 sums_t;
{% else %}
// A pixel's word is two channels of 16 bits. The products' sums may wrap on the way to results that fit.
#define ON_SHORTS(a, sign, b) (int16)(as_int8(as_short16((a).lo) sign as_short16((b).lo)), as_int8(as_short16((a).hi) sign as_short16((b).hi)))
#define PLUS(a, b) ON_SHORTS(a, +, b)
#define MINUS(a, b) ON_SHORTS(a, -, b)
typedef uint16 sums_t;
{% endif %}

INLINE void mix_pixels(int taps, const {{ type }}16 *d, {{ type }}16 *terms, int step) {
  terms[0] = taps == 1 ? d[0] : MINUS(d[0], d[2 * step]);
  if (taps >= 3) terms[step] = PLUS(d[step], d[2 * step]), terms[2 * step] = MINUS(d[2 * step], d[step]), terms[3 * step] = MINUS(d[3 * step], d[step]);
  if (taps == 5) terms[4 * step] = MINUS(d[3 * step], d[4 * step]), terms[5 * step] = d[4 * step], terms[6 * step] = MINUS(d[5 * step], d[4 * step]);
}

INLINE int place_of(int term) { return term < 4 ? term : term == 6 ? 3 : term - 4; }

INLINE void mix_products(sums_t *m, int step) {
  m[0] = m[0] + m[step] + m[2 * step], m[step] = m[step] - m[2 * step] + m[3 * step];
}
{% if is_float %}

INLINE bool has_zero_taps(TENSORS, index_t batch, index_t n_tile, int k_tile) {
  global const uint *flags = (global const uint *)find_zero_taps(ARGUMENTS, batch, n_tile, k_tile);
  uint16 found = 0;
  for (int vector = 0; vector < TILE_N * TILE_K / 64; vector++) found |= vload16(vector, flags);
  return any(found != 0);
}
{% endif %}
{% if image %}

KERNEL(interleave) {
  const index_t spans = {{ image.spans }}, line = get_group_id(0) / spans;
  const index_t first_x = min((index_t)(get_group_id(0) % spans * {{ image.span }}), (index_t){{ image.last_x }});
  {{ type }} planes[16][{{ image.span }}];
  _Pragma("unroll 1") for (int channel = 0; channel < 16; channel++)
    _Pragma("unroll 1") for (int start = 0; start < {{ image.span }}; start += {{ image.width }}) {
      const int x = min(start, {{ image.span - image.width }});
      vstore{{ image.width }}(load_plane(ARGUMENTS, line, first_x + x, channel), 0, planes[channel] + x);
    }
  _Pragma("unroll 1") for (int start = 0; start < {{ image.span }}; start += 4) {
    const int x = min(start, {{ image.span - 4 }});
    {{ type }}16 pixels[4];
    {{ image.read }}(planes[0] + x, {{ image.span }}, pixels);
    UNROLL for (int i = 0; i < 4; i++) store_pixel(ARGUMENTS, line, first_x + x + i, pixels[i]);
  }
}
{% endif %}

KERNEL(run) {
  const index_t tile = get_group_id(0), batch = tile / (TILES_M * TILES_N), n_tile = tile / TILES_M % TILES_N;
  const index_t first_m = tile % TILES_M * TILE_M, first_n = n_tile * TILE_N;
  const int rows = min(M - first_m, (index_t)TILE_M), columns = min(N - first_n, (index_t)TILE_N);
  // The padding keeps the terms, and the places, out of one another's cache sets.
  {{ type }} mixed[TERMS][TILE_M * TILE_K + 16] __attribute__((aligned(64)));
  {{ type }} products[PLACES][TILE_M * TILE_N + 16] __attribute__((aligned(64)));
  {{ type }} results[Y_SIDE][2 * TILE_M * TILE_N] __attribute__((aligned(64)));
  global const {{ type }} *weights = find_weights(ARGUMENTS, batch, n_tile);

{% if is_float %}
  // The differences would turn an infinity into NaN, and may overflow where the plain sum doesn't.
  // So results that aren't finite are replaced, in a second attempt, by plain sums.
  _Pragma("unroll 1") for (int attempt = 0; attempt < 2; attempt++) {
{% else %}
  {
{% endif %}
    _Pragma("unroll 1") for (int k_tile = 0; k_tile < CHANNELS / TILE_K; k_tile++) {
      const bool is_plain = {{ "attempt || has_zero_taps(ARGUMENTS, batch, n_tile, k_tile)" if is_float else "false" }};
      for (int m = 0; m < rows; m++)
        _Pragma("unroll 1") for (int vector = 0; vector < TILE_K / RUN * PIECES; vector++) {
          const int run = vector / PIECES, piece = vector % PIECES, at = m * TILE_K + run * RUN + min(piece * 16, RUN - 16);
          {{ type }}16 window[Y_WINDOW * X_WINDOW], halfway[Y_TERMS * X_WINDOW], terms[X_TERMS];
          load_window(ARGUMENTS, batch, first_m + m, k_tile * (TILE_K / RUN) + run, piece, window);
          if (is_plain) {
            UNROLL for (int pixel = 0; pixel < Y_WINDOW * X_WINDOW; pixel++) vstore16(window[pixel], 0, mixed[pixel] + at);
            continue;
          }
          UNROLL for (int j = 0; j < X_WINDOW; j++) mix_pixels(Y_TAPS, window + j, halfway + j, X_WINDOW);
          UNROLL for (int i = 0; i < Y_TERMS; i++) {
            mix_pixels(X_TAPS, halfway + i * X_WINDOW, terms, 1);
            UNROLL for (int j = 0; j < X_TERMS; j++) vstore16(terms[j], 0, mixed[i * X_TERMS + j] + at);
          }
        }

{% if is_float %}
      if (is_plain) {
        _Pragma("unroll 1") for (int place = 0; place < PLACES && k_tile == 0; place++)
          for (int vector = 0; vector < rows * TILE_N / 16; vector++) vstore16((float16)0, vector, products[place]);
        _Pragma("unroll 1") for (int n = 0; n < columns; n += PANEL)
          _Pragma("unroll 1") for (int tap = 0; tap < Y_TAPS * X_TAPS; tap++) {
            float16 panel[TILE_K][MICRO_VECTORS];
            _Pragma("unroll 1") for (int j = 0; j < MICRO_VECTORS; j++)
              _Pragma("unroll 1") for (int k = 0; k < TILE_K; k++)
                panel[k][j] = load_b(ARGUMENTS, batch, (first_n + n) / 16 + j, tap, k_tile * TILE_K + k);
            _Pragma("unroll 1") for (int result = 0; result < Y_SIDE * 2; result++) {
              const float *a = mixed[(result / 2 + tap / X_TAPS) * X_WINDOW + result % 2 + tap % X_TAPS];
              {{ cpu.microkernels("float", "products[3 * (result / 2 * 4 + result % 2)] + (m + i) * TILE_N + n", false, "true") | indent(14) }}
            }
          }
        continue;
      }
{% endif %}
      _Pragma("unroll 1") for (int term = 0; term < TERMS; term++)
        _Pragma("unroll 1") for (int n = 0; n < columns; n += PANEL) {
          global const {{ type }} *panel = weights + ((k_tile * TERMS + term) * TILE_N + n) * TILE_K;
          global const {{ type }} *next_panel = panel + TILE_K * PANEL;
          const {{ type }} *a = mixed[term];
          {{ type }} *totals = products[place_of(term / X_TERMS) * 4 + place_of(term % X_TERMS)] + n;
          const bool has_totals = k_tile || term / X_TERMS >= 4 || term % X_TERMS >= 4;
          {{ cpu.microkernels(type, "totals + (m + i) * TILE_N", type, "has_totals") | indent(10) }}
        }
    }

{% if is_float %}
    float16 probe = 0;
{% endif %}
    for (int m = 0; m < rows; m++)
      _Pragma("unroll 1") for (int vector = 0; vector < (columns + 15) / 16; vector++) {
        sums_t sums[PLACES];
        UNROLL for (int place = 0; place < PLACES; place++) sums[place] = as_{{ "float" if is_float else "uint" }}16(vload16(vector, products[place] + m * TILE_N));
        UNROLL for (int j = 0; j < 4 && Y_SIDE > 1; j++) mix_products(sums + j, 4);
        UNROLL for (int i = 0; i < Y_SIDE; i++) {
          mix_products(sums + 4 * i, 1);
          UNROLL for (int j = 0; j < 2; j++) {
            {{ type }} *own = results[i] + ((m / X_DILATION * 2 + j) * X_DILATION + m % X_DILATION) * TILE_N;
{% if is_float %}
            if (attempt) sums[4 * i + j] = fabs(vload16(vector, own)) < INFINITY ? vload16(vector, own) : sums[4 * i + j];
            vstore16(sums[4 * i + j], vector, own);
{% else %}
            // The weights were doubled along each axis that has a transform.
            vstore16(as_int16(sums[4 * i + j]) >> (Y_TAPS > 1 ? 2 : 1), vector, own);
{% endif %}
          }
{% if is_float %}
          probe += sums[4 * i] + sums[4 * i + 1];
{% endif %}
        }
      }
{% if is_float %}
    if (all(fabs(probe) < INFINITY)) break;
{% endif %}
  }

  // A tile's patches may lie in several rows of an image.
  _Pragma("unroll 1") for (int n = 0; n < columns; n += STORED_COLUMNS)
    _Pragma("unroll 1") for (int m = 0, count; m < rows; m += count) {
      const index_t patch = first_m + m, image = patch / (X_PATCHES * Y_PATCHES), row = patch / X_PATCHES % Y_PATCHES;
      const index_t top = row / Y_DILATION * Y_DILATION * Y_SIDE + row % Y_DILATION, left = patch % X_PATCHES * 2;
      count = min((index_t)(rows - m), X_PATCHES - left / 2);
      _Pragma("unroll 1") for (int i = 0; i < Y_SIDE && top + i * Y_DILATION < Y_RESULTS; i++)
        store_line(ARGUMENTS, batch, image * Y_RESULTS + top + i * Y_DILATION, left, min((index_t)(2 * count), X_RESULTS - left),
                   first_n + n, columns - n, results[i] + 2 * m * TILE_N + n);
    }
}
{% endblock %}
