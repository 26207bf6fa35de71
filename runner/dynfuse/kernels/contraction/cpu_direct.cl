{% extends "emit/base.cl" %}
{% import "emit/cpu.cl" as cpu with context %}
{% import "contraction/cpu_convolution.cl" as convolution with context %}

{% block kernels %}
#define PANEL (VECTORS * LANES)
#define PANELS ((N + PANEL - 1) / PANEL)
{{ convolution.store_line(epilogue) }}

// Where in the patch each line of results begins, and how far beyond that each tap reads.
constant int line_offsets[LINES] = { {{ line_offsets | join(", ") | wordwrap(100, wrapstring="\n  ") }} };
constant int tap_offsets[TAPS] = { {{ tap_offsets | join(", ") | wordwrap(100, wrapstring="\n  ") }} };

// Groups, and the phases of a transposed convolution, share lines of memory. So they are neighbouring tiles.
KERNEL(run) {
  const index_t tile = get_group_id(0), batch = tile % BATCHES, box = tile / (BATCHES * TILES_N);
  const index_t first_n = tile / BATCHES % TILES_N * TILE_N;
  const int columns = min(N - first_n, (index_t)TILE_N);
  {{ type }} patch[PATCH_FLOATS] __attribute__((aligned(64))), totals[LINES][LENGTH * TILE_N] __attribute__((aligned(64)));
{% if skips_overlap %}
  // With a run-time length, most of a line's last tile may repeat its neighbour.
  const int overlap = find_overlap(ARGUMENTS, box);
{% endif %}
  int taps[TAPS], tap_count = 0;
  for (int tap = 0; tap < TAPS; tap++)
    if (has_tap(ARGUMENTS, batch, tap)) taps[tap_count++] = tap;

  for (int slice = 0; slice < SLICES; slice++) {
{% if reads_planes %}
    _Pragma("unroll 1") for (int channel = 0; channel < CHANNELS; channel++)
      _Pragma("unroll 1") for (int line = 0; line < PATCH_LINES; line++)
        _Pragma("unroll 1") for (int start = 0; start < PATCH_LENGTH; start += {{ load_width }}) {
          const int x = min(start, PATCH_LENGTH - {{ load_width }});
{% else %}
    _Pragma("unroll 1") for (int line = 0; line < PATCH_LINES; line++)
      _Pragma("unroll 1") for (int x = 0; x < PATCH_LENGTH; x++)
        UNROLL for (int start = 0; start < CHANNELS; start += {{ load_width }}) {
          const int channel = min(start, CHANNELS - {{ load_width }});
{% endif %}
          {{ type }} *place = patch + (line * PATCH_LENGTH + x) * PIXEL_PITCH + channel * CHANNEL_PITCH;
          {{ cpu.write(load_width, "load(ARGUMENTS, batch, box, line, x, slice * CHANNELS + channel)", "place") }};
        }

    _Pragma("unroll 1") for (int n = 0; n < columns; n += PANEL) {
      global const {{ type }} *panel = {{ weights }} + ((batch * PANELS + (first_n + n) / PANEL) * SLICES + slice) * (TAPS * CHANNELS * PANEL);
      _Pragma("unroll 1") for (int line = 0; line < LINES; line++) {
{% for start, end, count in microkernels %}
        _Pragma("unroll 1") for (int x = {{ start }}; x < {{ end }}; x += {{ count }}) {
{% if skips_overlap %}
          if (x + {{ count }} <= overlap) continue;
{% endif %}
          {{ type }} *own = totals[line] + x * TILE_N + n;
          {{ type }}{{ LANES }} acc[{{ count }}][VECTORS];
          UNROLL for (int i = 0; i < {{ count }}; i++)
            UNROLL for (int j = 0; j < VECTORS; j++) acc[i][j] = slice ? vload{{ LANES }}(j, own + i * TILE_N) : 0;
          _Pragma("unroll 1") for (int turn = 0; turn < tap_count; turn++) {
            const {{ type }} *a = patch + line_offsets[line] + x * STRIDE * PIXEL_PITCH + tap_offsets[taps[turn]];
            global const {{ type }} *weights = panel + taps[turn] * CHANNELS * PANEL;
            _Pragma("unroll {{ CHANNELS if CHANNELS <= 4 else 2 }}") for (int channel = 0; channel < CHANNELS; channel++) {
              {{ type }}{{ LANES }} b[VECTORS];
              UNROLL for (int j = 0; j < VECTORS; j++) b[j] = vload{{ LANES }}(j, weights + channel * PANEL);
              UNROLL for (int i = 0; i < {{ count }}; i++)
                UNROLL for (int j = 0; j < VECTORS; j++)
                  acc[i][j] = multiply_add(({{ type }}{{ LANES }})a[i * STRIDE * PIXEL_PITCH + channel * CHANNEL_PITCH], b[j], acc[i][j]);
            }
          }
          UNROLL for (int i = 0; i < {{ count }}; i++)
            UNROLL for (int j = 0; j < VECTORS; j++) vstore{{ LANES }}(acc[i][j], j, own + i * TILE_N);
        }
{% endfor %}
      }
    }
  }

  _Pragma("unroll 1") for (int n = 0; n < columns; n += STORED_COLUMNS)
    _Pragma("unroll 1") for (int line = 0; line < LINES; line++)
{% set x, count, results = (" + overlap", " - overlap", " + overlap * TILE_N") if skips_overlap else ("", "", "") %}
      store_line(ARGUMENTS, batch, find_line(ARGUMENTS, box, line), find_x(ARGUMENTS, box){{ x }}, LENGTH{{ count }}, first_n + n, columns - n, totals[line]{{ results }} + n);
}
{% endblock %}
