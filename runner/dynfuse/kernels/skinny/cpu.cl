{% extends "emit/base.cl" %}
{% import "emit/cpu.cl" as cpu %}
{% import "skinny/common.cl" as skinny with context %}
{% import "skinny/cpu_blocks.cl" as blocks with context %}

{% block kernels %}
{{ cpu.prefetch(3) }}
#define EACH_PIECE UNROLL for (int at = 0; at < BLOCK; at++)
#define EACH_MEMBER UNROLL for (int member = 0; member < 2; member++)
#define EACH_ROW UNROLL for (int row = 0; row < TILE; row++) if (row < rows)

typedef float{{ width }} lanes_t;

// A row of weights, with the scale and the addend of each SPAN of them.
typedef struct {
  global const {{ weight_type }} *weights;
{% if format.group %}
  float scales[SPAN_PIECES * WIDTH]{{ ", addends[SPAN_PIECES * WIDTH]" if format.has_addend }};
{% endif %}
} stream_t;

// The last block ends where the row does. Where it overlaps the one before, the vectors hold zeros.
INLINE uint first_piece(uint block) { return {{ "min(block * BLOCK, (uint)(PIECES - BLOCK))" if PIECES % BLOCK else "block * BLOCK" }}; }

INLINE lanes_t load_weights(global const {{ weight_type }} *weights, uint piece) {
{% if format.bits == 4 %}
  const uint{{ width }} words = weights[piece * WIDTH / 8] >> piece * WIDTH % 8 * 4;
  return convert_float{{ width }}(as_int{{ width }}(words << {{ skinny.nibble_shifts(width) }}) >> 28);
{% elif format.byte_float %}
  return widen_byte_floats(as_uint{{ width // 4 }}(vload{{ width }}(piece, weights)));
{% else %}
  const {{ weight_type }}{{ width }} stored = vload{{ width }}(piece, weights);
  return {{ widened.weight }};
{% endif %}
}
{% for name, factor in format.factors.items() %}

INLINE lanes_t widen_{{ name }}s({{ factor_types[name] }}{{ width }} stored) { return {{ widened[name] }}; }

INLINE lanes_t load_{{ name }}s(global const {{ factor_types[name] }} *stored, uint piece) {
  {% if factor.group == SPAN %}
  if (piece < SPANS / WIDTH) return widen_{{ name }}s(vload{{ width }}(piece, stored));
  piece = SPANS / WIDTH;
  {% endif %}
  {{ factor_types[name] }} lanes[WIDTH];
  UNROLL for (uint lane = 0; lane < WIDTH; lane++)
    lanes[lane] = piece * WIDTH + lane < SPANS ? stored[(piece * WIDTH + lane) / {{ factor.group // SPAN }}] : 0;
  return widen_{{ name }}s(vload{{ width }}(0, lanes));
}
{% endfor %}

INLINE void open_stream(TENSORS, index_t pair, int member, stream_t *stream) {
  stream->weights = find_weights(ARGUMENTS, pair, member);
{% if format.group %}
  {% for name in format.factors %}
  global const {{ factor_types[name] }} *{{ name }}s = find_{{ name }}s(ARGUMENTS, pair, member);
  {% endfor %}
  for (uint piece = 0; piece < SPAN_PIECES; piece++) {
    const lanes_t scale = load_scales(scales, piece);
    vstore{{ width }}(scale, piece, stream->scales);
  {% if format.has_addend %}
    vstore{{ width }}({{ "load_offsets(offsets, piece)" if format.offset }}{{ " - load_zeros(zeros, piece) * scale" if format.zero }}, piece, stream->addends);
  {% endif %}
  }
{% endif %}
}
{% if format.group %}

INLINE lanes_t scales_of(const stream_t *stream, uint block) {
  {% if SPAN % (BLOCK * WIDTH) == 0 or SPANS == 1 %}
  return stream->scales[block * (BLOCK * WIDTH) / SPAN];
  {% elif SPAN == 32 %}
  return vload2(0, stream->scales + first_piece(block) / 4).s00001111;
  {% else %}
  const uint first = first_piece(block) * WIDTH;
  return (float8)((float4)stream->scales[first / SPAN], (float4)stream->scales[(first + 32) / SPAN]);
  {% endif %}
}
{% endif %}

{{ (blocks.nibbles() if format.bits == 4 else blocks.floats()) | trim }}

typedef struct {
  block_t blocks[BLOCKS];
{% if format.has_addend %}
  float span_sums[SPAN_PIECES * WIDTH];
{% endif %}
  float totals[{{ identities | length or 1 }}];
} vector_t;

// A core's own prefetcher asks for too few lines at a time, and starts anew in each page.
INLINE void prefetch_bytes(global const void *weights, index_t start, int count) {
  for (int byte = 0; byte < count; byte += 64) PREFETCH((size_t)weights + start + byte);
}

{{ cpu.sum_of(width) }}

INLINE void hold(TENSORS, index_t row, vector_t *vector) {
  {{ skinny.reductions(0) | trim | indent(2) }}
  for (int level = 0; level < {{ identities | length }}; level++) vector->totals[level] = totals[level];
{% if format.has_addend %}
  for (uint piece = 0; piece < SPAN_PIECES; piece++) vstore{{ width }}((lanes_t)0, piece, vector->span_sums);
{% endif %}
  for (uint block = 0; block < BLOCKS; block++) {
    lanes_t pieces[BLOCK];
    EACH_PIECE pieces[at] = load_vector(ARGUMENTS, row, first_piece(block) + at, totals);
{% if PIECES % BLOCK %}
    EACH_PIECE if (first_piece(block) + at < block * BLOCK) pieces[at] = 0;
{% endif %}
{% if format.has_addend %}
    EACH_PIECE vector->span_sums[(first_piece(block) + at) / (SPAN / WIDTH)] += sum_of(pieces[at]);
{% endif %}
    hold_block(pieces, vector->blocks + block);
  }
}

// A row's sums have the same order however many `rows` there are.
INLINE void multiply(const stream_t streams[2], const vector_t *vectors, const int rows, float products[TILE][2]) {
  lanes_t sums[TILE][2], parts[TILE][2];
  EACH_ROW EACH_MEMBER sums[row][member] = 0;
{% if format.has_addend %}
  for (uint piece = 0; piece < SPAN_PIECES; piece++) EACH_ROW EACH_MEMBER
    sums[row][member] = fma(vload{{ width }}(piece, streams[member].addends), vload{{ width }}(piece, vectors[row].span_sums), sums[row][member]);
{% endif %}
  _Pragma("unroll 1") for (uint block = 0; block < BLOCKS; block++) {
    EACH_MEMBER prefetch_bytes(streams[member].weights, block * BLOCK_BYTES + AHEAD, BLOCK_BYTES);
    const block_t *blocks[TILE];
    EACH_ROW blocks[row] = vectors[row].blocks + block;
    multiply_block(streams, block, blocks, rows, parts);
{% if format.group %}
    EACH_MEMBER EACH_ROW sums[row][member] = fma(parts[row][member], scales_of(streams + member, block), sums[row][member]);
{% else %}
    EACH_MEMBER EACH_ROW sums[row][member] += parts[row][member];
{% endif %}
  }
  EACH_ROW EACH_MEMBER products[row][member] = sum_of(sums[row][member]);
}

{% if format.group %}
// A sum of codes times large inputs may overflow before it is scaled. Such a result is redone with the scaled weights.
INLINE float redone(TENSORS, index_t pair, int member, index_t row, const float *totals) {
  stream_t stream;
  open_stream(ARGUMENTS, pair, member, &stream);
  lanes_t sums = 0;
  _Pragma("unroll 1") for (uint piece = 0; piece < PIECES; piece++) {
    const uint span = piece / (SPAN / WIDTH);
    const lanes_t weights = load_weights(stream.weights, piece) * stream.scales[span]{{ " + stream.addends[span]" if format.has_addend }};
    sums = fma(weights, load_vector(ARGUMENTS, row, piece, totals), sums);
  }
  return sum_of(sums);
}

{% endif %}
// STEP pairs times a tile of the vectors.
INLINE void take_step(TENSORS, index_t start, index_t first_row, const vector_t *vectors, int rows) {
  float products[STEP][TILE][2] = {0};
  _Pragma("unroll 1") for (int at = 0; at < STEP; at++) {
    stream_t streams[2];
    EACH_MEMBER open_stream(ARGUMENTS, start + at, member, streams + member);
{% for count in tile_rows %}
    {{ "else " if not loop.first }}{{ "if (rows == %d) " % count if not loop.last }}multiply(streams, vectors, {{ count }}, products[at]);
{% endfor %}
  }
{% if format.group %}
  float total = 0;
  UNROLL for (int at = 0; at < STEP; at++) EACH_ROW total += products[at][row][0] + products[at][row][1];
  if (!(fabs(total) < INFINITY))
    _Pragma("unroll 1") for (int each = 0; each < rows * STEP * 2; each++) {
      const int row = each / (STEP * 2), at = each / 2 % STEP, member = each % 2;
      if (!(fabs(products[at][row][member]) < INFINITY))
        products[at][row][member] = redone(ARGUMENTS, start + at, member, first_row + row, vectors[row].totals);
    }
{% endif %}
  // An epilogue is one long chain of instructions, so a few in a row take little longer than one.
  _Pragma("unroll 1") for (int row = 0; row < rows; row++)
    for (int at = 0; at < STEP; at++) epilogue(ARGUMENTS, first_row + row, start + at, products[at][row][0], products[at][row][1]);
}

KERNEL(run) {
{{ skinny.skip_unneeded() }}  const index_t first = {{ own_group }} * GROUP_PAIRS;
  EACH_MEMBER prefetch_bytes(find_weights(ARGUMENTS, first, member), 0, AHEAD);

  // If the cache can't hold all the vectors, the weights are read once for each HELD of them.
  vector_t vectors[HELD];
  for (index_t first_row = 0; first_row < {{ real_vectors }}; first_row += HELD) {
    const int held = min((index_t)({{ real_vectors }} - first_row), (index_t)HELD);
    _Pragma("unroll 1") for (int row = 0; row < held; row++) hold(ARGUMENTS, first_row + row, vectors + row);
    for (index_t start = first; start < first + GROUP_PAIRS; start += STEP)
      for (int row = 0; row < held; row += TILE) take_step(ARGUMENTS, start, first_row + row, vectors + row, min(held - row, TILE));
  }
}
{% endblock %}
