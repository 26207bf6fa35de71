{# How a CPU holds a block of a vector, and multiplies it by a block of weights. A block is BLOCK pieces of WIDTH. #}

{% macro floats() %}
typedef struct { lanes_t pieces[BLOCK]; } block_t;

INLINE void hold_block(const lanes_t pieces[BLOCK], block_t *block) { EACH_PIECE block->pieces[at] = pieces[at]; }

// Each weight is widened once for all the rows.
INLINE void multiply_block(const stream_t streams[2], uint block, const block_t *blocks[TILE], int rows, lanes_t parts[TILE][2]) {
  EACH_PIECE EACH_MEMBER {
    const lanes_t weights = load_weights(streams[member].weights, first_piece(block) + at);
    EACH_ROW parts[row][member] = at ? fma(weights, blocks[row]->pieces[at], parts[row][member]) : weights * blocks[row]->pieces[at];
  }
}
{% endmacro %}

{# Widening a nibble to a float takes as long as widening a byte, so nibbles are multiplied as 16-bit integers. #}
{% macro nibbles() %}
{% set ints, uints, shorts = "int%d" % WIDTH, "uint%d" % WIDTH, "short%d" % (2 * WIDTH) %}
#define ROUNDER 0x1.8p23f

// A lane has one word of weights. Its eight elements of the vector are in fixed point, with a `unit` of their own,
// and in LIMBS parts of 15 bits. Each of `digits` meets one nibble from each half of the word.
typedef struct {
  {{ shorts }} digits[LIMBS][4];
  lanes_t unit;
} block_t;

INLINE void hold_block(lanes_t pieces[BLOCK], block_t *block) {
  UNROLL for (int level = 0; level < 3; level++) {
    lanes_t parted[BLOCK];
    UNROLL for (int at = 0; at < 4; at++) {
      parted[at] = (lanes_t)(pieces[2 * at].even, pieces[2 * at + 1].even);
      parted[at + 4] = (lanes_t)(pieces[2 * at].odd, pieces[2 * at + 1].odd);
    }
    EACH_PIECE pieces[at] = parted[at];
  }
  // The unit is a normal float. It is infinite if an element is not finite, and the product is then redone.
  {{ uints }} exponent = 15u << 23;
  EACH_PIECE exponent = max(exponent, as_{{ uints }}(pieces[at]) & 0x7f800000u);
  block->unit = as_float{{ WIDTH }}(exponent) * 0x1p-14f;
  EACH_PIECE pieces[at] *= as_float{{ WIDTH }}(((254u + 14u) << 23) - exponent);
  UNROLL for (int limb = 0; limb < LIMBS; limb++) {
    {{ uints }} whole[BLOCK];
    EACH_PIECE {
      // Adding ROUNDER leaves the nearest integer in the low bits.
      const lanes_t shifted = as_float{{ WIDTH }}(min(as_{{ uints }}(pieces[at] + ROUNDER), as_uint(ROUNDER) + 0x7fffu));
      whole[at] = as_{{ uints }}(shifted);
      pieces[at] = (pieces[at] - (shifted - ROUNDER)) * 0x1p15f;
    }
    UNROLL for (int at = 0; at < 4; at++) block->digits[limb][at] = as_{{ shorts }}((whole[at] & 0xffffu) | whole[at + 4] << 16);
  }
}

INLINE void multiply_block(const stream_t streams[2], uint block, const block_t *blocks[TILE], int rows, lanes_t parts[TILE][2]) {
  EACH_MEMBER {
    const u{{ shorts }} halves = as_u{{ shorts }}(vload{{ WIDTH }}(0, streams[member].weights + first_piece(block) * WIDTH / 8));
    {{ shorts }} codes[4];
    UNROLL for (int at = 0; at < 4; at++) codes[at] = as_{{ shorts }}(halves << (ushort)(12 - 4 * at)) >> (short)12;
    EACH_ROW {
      lanes_t units = 0;
      UNROLL for (int limb = LIMBS - 1; limb >= 0; limb--) {
        {{ ints }} total = 0;
        UNROLL for (int at = 0; at < 4; at++) total += multiply_pairs(as_{{ ints }}(codes[at]), as_{{ ints }}(blocks[row]->digits[limb][at]));
        units = limb == LIMBS - 1 ? convert_float{{ WIDTH }}(total) : fma(units, (lanes_t)0x1p-15f, convert_float{{ WIDTH }}(total));
      }
      parts[row][member] = units * blocks[row]->unit;
    }
  }
}
{% endmacro %}
