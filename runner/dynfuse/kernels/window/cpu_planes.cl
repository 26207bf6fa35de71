{% extends "emit/base.cl" %}
{% block kernels %}
// The last vector of a line overlaps its neighbour, and so do the last LINES lines of a tile.
KERNEL(run) {
  const index_t tile = get_group_id(0);
  float patch[{{ "PATCH_LINES * PATCH_LENGTH" if PATCH_LINES is number and PATCH_LENGTH is number else most_floats }}] __attribute__((aligned(64)));
  _Pragma("unroll 1") for (int line = 0; line < PATCH_LINES; line++)
    _Pragma("unroll 1") for (int start = 0; start < PATCH_LENGTH; start += LOAD_WIDTH) {
      const int x = min(start, PATCH_LENGTH - LOAD_WIDTH);
      vstore{{ LOAD_WIDTH }}(load(ARGUMENTS, tile, line, x), 0, patch + line * PATCH_LENGTH + x);
    }

  _Pragma("unroll 1") for (int z = 0; z < DEPTH; z++)
    _Pragma("unroll 1") for (int top = 0; top < HEIGHT; top += LINES)
      _Pragma("unroll 1") for (int start = 0; start < LENGTH; start += WIDTH) {
        const int y = min(top, HEIGHT - LINES), x = min(start, LENGTH - WIDTH);
        float{{ WIDTH }} totals[LINES], results[LINES];
        UNROLL for (int line = 0; line < LINES; line++) totals[line] = {{ identity }};
        _Pragma("unroll 1") for (int step = 0; step < STEPS; step++) add_taps(ARGUMENTS, tile, z, y, step, patch + x, totals);
        // The copy lets the totals stay in registers, with only one instance of the epilogue.
        UNROLL for (int line = 0; line < LINES; line++) results[line] = totals[line];
        _Pragma("unroll 1") for (int line = top - y; line < LINES; line++) store(ARGUMENTS, tile, z, y + line, x, results[line]);
      }
}
{% endblock %}
