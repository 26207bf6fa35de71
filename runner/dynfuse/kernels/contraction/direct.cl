{# A work-group computes a tile of pixels for all the output channels of one group. Each warp has MMAS_M blocks of 16 pixels.

     patch, in local memory        For each slice of the input channels, the work-group copies the tile's patch. A tap's
     +---------------+             fragment of A is then 16 of its pixels, wherever they are: ldmatrix takes an address from
     | +---------+   |             each lane. For mma, B is packed as fragments, which come straight from the L1 cache.
     | | tap 0,0 |-+ |             For wgmma, each turn's weights are copied ahead to a ring of PIPELINE_DEPTH buffers.
     | +---------+ | |
     |   +---------+ |             The patch is not copied ahead. Several work-groups share a compute unit, and take turns.
     +---------------+
#}
{% extends "emit/base.cl" %}
{% import "emit/ptx.cl" as ptx with context %}

{% block instructions %}
{{ ptx.shuffle() if target.emulated }}
{{ ptx.work_item() }}
{{ ptx.copies(false) }}
{{ ptx.load_matrices(false) }}
{% if PIPELINE_DEPTH %}
{{ ptx.wgmma_ordering("f" if instruction.accumulator.is_float else "r") }}
{{ ptx.wgmma("wgmma", instruction.a, none, {"mn": 8 * MMAS_N, "transposed": false}, b_type=instruction.b) }}
{% else %}
{{ ptx.mma(instruction.a, instruction.b) }}
{% endif %}
{% endblock %}

{% block kernels %}
#define WARP_ROWS (MMAS_M * 16)
#define PITCH (WARP_ROWS + 4)
#define TURNS (SLICES * LOOPED_TAPS)
#define STEP_CHUNKS (MMAS_N * 16)
#define TURN_CHUNKS (STEPS * STEP_CHUNKS)

{% if PIPELINE_DEPTH %}
// Starts to copy the weights of the first turn from `turn` on that has a tap. Returns the turn after that one.
INLINE uint copy_weights(TENSORS, local uint4 *ring, uint buffer, uint batch, uint turn) {
  while (turn < TURNS && !has_tap(ARGUMENTS, batch, turn % LOOPED_TAPS)) turn++;
  if (turn < TURNS) {
    const uint thread = work_item();
    global const uint4 *from = (global const uint4 *){{ weights }} + (batch * TURNS + turn) * TURN_CHUNKS + thread;
    UNROLL for (uint first = 0; first < TURN_CHUNKS; first += THREADS)
      if (first + THREADS <= TURN_CHUNKS || first + thread < TURN_CHUNKS) copy_async(ring, (buffer * TURN_CHUNKS + first + thread) * 16, from + first, 16);
  }
  COMMIT_COPIES;
  return turn + 1;
}

// The weights' matrices of 8 columns by one chunk follow each other along K, and then along N.
#define STEP(step, lower, upper, is_whole) { \
    uint4 a[MMAS_M]; \
    UNROLL for (int i = 0; i < MMAS_M; i++) { \
      a[i] = load_matrices(shared, at[i] + is_upper * ((upper) - (lower)) + (lower)); \
      if (!(is_whole)) a[i].hi = 0; \
    } \
    const uint address = (uint)(size_t)ring / 16 % (1 << 14) + (buffer * STEPS + (step)) * STEP_CHUNKS; \
    WGMMA_FENCE; \
    UNROLL for (int i = 0; i < MMAS_M; i++) wgmma(acc[i], a[i], upsample(256u / 16, address + (128u / 16 << 16))); \
    WGMMA_COMMIT; \
    WGMMA_WAIT(1); \
  }
{% else %}
#define STEP(step, lower, upper, is_whole) { \
    uint2 b[MMAS_N]; \
    UNROLL for (int j = 0; j < MMAS_N; j++) b[j] = weights[((step) * MMAS_N + j) * 32]; \
    UNROLL for (int i = 0; i < MMAS_M; i++) { \
      uint4 a = load_matrices(shared, at[i] + is_upper * ((upper) - (lower)) + (lower)); \
      if (!(is_whole)) a.hi = 0; \
      UNROLL for (int j = 0; j < MMAS_N; j++) mma(acc[i] + 4 * j, a, b[j]); \
    } \
  }
{% endif %}

KERNEL(run) {
{% if PIPELINE_DEPTH %}
  local uint4 ring[(TURNS < PIPELINE_DEPTH ? TURNS : PIPELINE_DEPTH) * TURN_CHUNKS] __attribute__((aligned(128)));
{% endif %}
  local uint4 shared[PATCH_CHUNKS];
{% if target.emulated %}
  DECLARE_EXCHANGE;
{% endif %}
  RESIDENT({{ resident }});
  // Groups of channels, and a transposed convolution's phases, share their pixels in the L2 cache.
  const index_t batch = (uint)get_group_id(0) % BATCHES, tile = (uint)get_group_id(0) / BATCHES;
  const uint thread = get_local_id(0), lane = thread % 32, first_row = thread / 32 * WARP_ROWS;
  const bool is_upper = lane >= 16;
  {{ sum_type }} acc[MMAS_M][MMAS_N * 4];
  uint rows[MMAS_M];
  UNROLL for (int i = 0; i < MMAS_M; i++) {
    rows[i] = row_offset(ARGUMENTS, first_row + i * 16 + lane % 16);
    UNROLL for (int e = 0; e < MMAS_N * 4; e++) acc[i][e] = 0;
  }

{% if PIPELINE_DEPTH %}
  uint ahead = 0, buffer = 0;
  UNROLL for (uint each = 0; each < PIPELINE_DEPTH - 1; each++) ahead = copy_weights(ARGUMENTS, ring, each, batch, ahead);
{% endif %}
  _Pragma("unroll 1") for (uint slice = 0; slice < SLICES; slice++) {
    _Pragma("unroll 1") for (uint item = work_item(); item < FILL_ITEMS; item += THREADS) fill(ARGUMENTS, batch, tile, slice, item, shared);
    COMMIT_COPIES;
    AWAIT_COPIES(0);
    _Pragma("unroll 1") for (uint looped = 0; looped < LOOPED_TAPS; looped++) {
      if (!has_tap(ARGUMENTS, batch, looped)) continue;
      uint at[MMAS_M];
      UNROLL for (int i = 0; i < MMAS_M; i++) {
        at[i] = rows[i] + tap_offset(ARGUMENTS, looped);
{% if not target.emulated %}
        asm volatile("" : "+r"(at[i]));  // Or every step's addresses would be computed ahead, and spilled.
{% endif %}
{% if PIPELINE_DEPTH %}
        PIN(acc[i], MMAS_N * 4);
{% endif %}
      }
{% if PIPELINE_DEPTH %}
      AWAIT_COPIES(PIPELINE_DEPTH - 2);
{% else %}
      global const uint2 *weights = (global const uint2 *){{ weights }} + (((uint)batch * SLICES + slice) * LOOPED_TAPS + looped) * TURN_CHUNKS * 2 + lane;
{% endif %}
      // A step multiplies two chunks, whose rows the lower and the upper half of a warp name.
{% for pair in offsets | batch(2) %}
      STEP({{ loop.index0 }}, {{ pair[0] }}, {{ pair[-1] }}, {{ (pair | length == 2) | lower }})
  {% if PIPELINE_DEPTH and loop.first %}
      // The buffer that this refills was last read before the barrier above.
      ahead = copy_weights(ARGUMENTS, ring, (buffer + PIPELINE_DEPTH - 1) % PIPELINE_DEPTH, batch, ahead);
  {% endif %}
{% endfor %}
{% if PIPELINE_DEPTH %}
      WGMMA_WAIT(0);
      UNROLL for (int i = 0; i < MMAS_M; i++) PIN(acc[i], MMAS_N * 4);
      buffer = (buffer + 1) % PIPELINE_DEPTH;
{% endif %}
    }
{% if SLICES > 1 or not along_channels %}
    barrier(CLK_LOCAL_MEM_FENCE);
{% endif %}
  }

{% if along_channels %}
  UNROLL for (int i = 0; i < MMAS_M; i++)
    UNROLL for (int lower = 0; lower < 2; lower++)
      UNROLL for (int j = 0; j < MMAS_N; j += {{ run // 2 }}) {
        const {{ sum_type }} *own = acc[i] + 4 * j + 2 * lower;
        const uint row = first_row + i * 16 + lower * 8 + lane / 4, column = j * 8 + lane % 4 * {{ run }};
  {% for first in range(0, run, width) %}
        store(ARGUMENTS, batch, tile, row, (column + {{ first }}) / {{ width }}, ({{ vector_of(sum_type, width) }})({% for e in range(first, first + width) %}own[{{ e // 2 * 4 + e % 2 }}]{{ ", " if not loop.last }}{% endfor %}));
  {% endfor %}
      }
{% else %}
  // Each warp transposes 8 columns at a time, so that its lanes store adjacent pixels.
  local {{ sum_type }} *staged = (local {{ sum_type }} *)shared + thread / 32 * 8 * PITCH;
  UNROLL for (int j = 0; j < MMAS_N; j++) {
    SYNC_WARP;
    UNROLL for (int i = 0; i < MMAS_M; i++)
      UNROLL for (int e = 0; e < 4; e++) staged[(lane % 4 * 2 + e % 2) * PITCH + i * 16 + e / 2 * 8 + lane / 4] = acc[i][4 * j + e];
    SYNC_WARP;
    UNROLL for (uint first = 0; first < 8 * WARP_ROWS; first += 32 * {{ width }}) {
      const uint row = (first + lane * {{ width }}) % WARP_ROWS, column = (first + lane * {{ width }}) / WARP_ROWS;
      const {{ vector_of(sum_type, width) }} result = *(local const {{ vector_of(sum_type, width) }} *)(staged + column * PITCH + row);
      store(ARGUMENTS, batch, tile, (first_row + row) / {{ width }}, j * 8 + column, result);
    }
  }
{% endif %}
}
{% endblock %}
