{% extends "attention_backward/common.cl" %}
{% import "emit/ptx.cl" as ptx with context %}
{% import "emit/tiles.cl" as tiles with context %}

{% block instructions %}
{% set score_rows, value_rows, score_columns, value_columns = operands %}
{{ ptx.shuffle() }}
{{ ptx.work_item() }}
{{ ptx.copies(false, operands + [statistic]) }}
{% if is_hopper %}
{{ ptx.wgmma_ordering() }}
  {% for rows, columns in [(score_rows, score_columns), (value_rows, value_columns)] %}
{{ ptx.wgmma("start_" ~ columns.name, type, rows, columns, overwrites=true) }}
{{ ptx.wgmma("add_" ~ columns.name, type, rows, columns) }}
  {% endfor %}
  {% for tile in across %}
{{ ptx.wgmma("add_" ~ tile.name, type, none, tile) }}
  {% endfor %}
{% else %}
{{ ptx.load_matrices(false) }}
{{ ptx.load_matrices(true) }}
{{ ptx.mma(type) }}
{% endif %}
{% endblock %}

{% block run %}
{% set score_rows, value_rows, score_columns, value_columns = operands %}
{# Start `result` = `rows` times `columns`, summed along the heads' elements. #}
{% macro multiply(result, rows, columns) %}
{% set from_rows, from_columns = rows.name | upper ~ "_AT", columns.name | upper ~ "_AT(buffer)" %}
{% if is_hopper %}
    UNROLL for (int slice = 0; slice < {{ (rows.operand.k + 15) // 16 }}; slice++) {
      const ulong a = {{ rows.name }}_descriptor(shared, {{ from_rows }}, warpgroup * 64, slice);
      const ulong b = {{ columns.name }}_descriptor(shared, {{ from_columns }}, 0, slice);
      if (slice == 0) start_{{ columns.name }}({{ result }}, a, b);
      else add_{{ columns.name }}({{ result }}, a, b);
    }
    WGMMA_COMMIT;
{% else %}
    EACH_SCORE {{ result }}[e] = 0;
    UNROLL for (int slice = 0; slice < {{ (rows.operand.k + 15) // 16 }}; slice++) {
      const uint4 a = {{ rows.name ~ ("[slice]" if holds_rows else "_fragment(%s, warp * 16, slice)" % from_rows) }};
      UNROLL for (int j = 0; j < TILE_COLUMNS / 8; j += 2) {
        const uint4 b = {{ columns.name }}_fragment({{ from_columns }}, j * 8, slice);
        mma({{ result }} + 4 * j, a, b.lo);
        mma({{ result }} + 4 * j + 4, a, b.hi);
      }
    }
{% endif %}
{% endmacro %}
{# Start `acc` += `factors` times `tile`, summed along the columns. Two blocks of scores are laid out as one fragment of A is. #}
{% macro accumulate(acc, factors, tile, from) %}
    uint4 narrow_{{ factors }}[TILE_COLUMNS / 16];
    UNROLL for (int slice = 0; slice < TILE_COLUMNS / 16; slice++) {
      const float *own = {{ factors }} + 8 * slice;
      narrow_{{ factors }}[slice] = {{ narrow }}((float8)(own[0], own[1], own[2], own[3], own[4], own[5], own[6], own[7]));
{% if is_hopper %}
      PIN_FRAGMENT(narrow_{{ factors }}[slice]);
    }
    WGMMA_FENCE;
    UNROLL for (int slice = 0; slice < TILE_COLUMNS / 16; slice++)
      add_{{ tile.name }}({{ acc }}, narrow_{{ factors }}[slice], {{ tile.name }}_descriptor(shared, {{ from }}, 0, slice));
    WGMMA_COMMIT;
{% else %}
      UNROLL for (int j = 0; j < {{ tile.mn // 8 }}; j += 2) {
        const uint4 b = {{ tile.name }}_fragment({{ from }}, j * 8, slice);
        mma({{ acc }} + 4 * j, narrow_{{ factors }}[slice], b.lo);
        mma({{ acc }} + 4 * j + 4, narrow_{{ factors }}[slice], b.hi);
      }
    }
{% endif %}
{% endmacro %}
{% macro read_statistic(name, position) %}
{% if by_key %}
    float {{ name }}[SCORES / 2];
    UNROLL for (int slice = 0; slice < TILE_COLUMNS / 16; slice++) {
      const float4 four = as_float4(shared[STATISTICS_AT(buffer) / 16 + {{ position }} * TILE_COLUMNS / 4 + slice * 4 + lane % 4]);
      float *own = {{ name }} + 4 * slice;
      own[0] = four.s0, own[1] = four.s1, own[2] = four.s2, own[3] = four.s3;
    }
{% endif %}
{% endmacro %}
{% set results = [("acc", score_rows.k, width, "epilogue")] * has_result + [("value_acc", value_rows.k, value_width, "value_epilogue")] * has_value_gradient %}
{% for tile in operands %}
{{ tiles.define(tile) }}
{% endfor %}
{% for tile in across %}
{{ tiles.descriptor(tile) if is_hopper else tiles.swizzle(tile) ~ tiles.fragment(tile) }}
{% endfor %}
#define SCORE_ROWS_AT 0
#define VALUE_ROWS_AT SCORE_ROWS_BYTES
#define SCORE_COLUMNS_AT(buffer) (VALUE_ROWS_AT + VALUE_ROWS_BYTES + (buffer) * (SCORE_COLUMNS_BYTES + VALUE_COLUMNS_BYTES))
#define VALUE_COLUMNS_AT(buffer) (SCORE_COLUMNS_AT(buffer) + SCORE_COLUMNS_BYTES)
#define STATISTICS_AT(buffer) (SCORE_COLUMNS_AT(2) + (buffer) * {{ "8 * TILE_COLUMNS" if by_key else 0 }})

// A lane has two rows, and two scores of each in every block of eight columns.
#define SCORES (TILE_COLUMNS / 2)
#define EACH_SCORE UNROLL for (int e = 0; e < SCORES; e++)
#define ROW(e) (top + (e) / 2 % 2 * 8)
#define COLUMN(e) (step.tile * TILE_COLUMNS + (int)(lane % 4 * 2) + (e) / 4 * 8 + (e) % 2)
#define QUERY_OF(e) ({{ "(e) / 4 * 2 + (e) % 2" if by_key else "(e) / 2 % 2" }})

// Heads that share their keys take turns, each with all its tiles.
typedef struct { int sharer, tile; } Step;
#define HEAD(step) (work.batch * SHARERS + (SHARERS > 1 ? (step).sharer : 0))
#define EXISTS(step) (SHARERS > 1 ? (step).sharer < SHARERS : (step).tile < work.end_tile)
INLINE Step next_step(TENSORS, Work work, Step step) {
  if (++step.tile == work.end_tile && SHARERS > 1) step.tile = work.first_tile, step.sharer++;
  return step;
}

INLINE void copy_columns(TENSORS, local uint4 *shared, uint buffer, Work work, Step step, uint thread) {
  fill_score_columns(ARGUMENTS, shared, SCORE_COLUMNS_AT(buffer), HEAD(step), step.tile, 0, thread);
  fill_value_columns(ARGUMENTS, shared, VALUE_COLUMNS_AT(buffer), HEAD(step), step.tile, 0, thread);
{% if by_key %}
  // Of each 16 columns, the four that one lane needs become adjacent.
  const uint place = thread / 16 * 16 + thread / 2 % 4 * 4 + thread / 8 % 2 * 2 + thread % 2;
  if (thread < TILE_COLUMNS) copy_statistics(ARGUMENTS, HEAD(step), step.tile * TILE_COLUMNS + thread, shared, STATISTICS_AT(buffer) + 4 * place);
{% endif %}
  COMMIT_COPIES;
}

KERNEL(run) {
  local uint4 shared[STATISTICS_AT(2) / 16] __attribute__((aligned(1024)));
{% if target.emulated %}
  DECLARE_EXCHANGE;
{% endif %}
  RESIDENT({{ resident_groups }});
  const uint thread = get_local_id(0), lane = thread % 32, warp = thread / 32;
{% if is_hopper %}
  uint warpgroup;  // Through a shuffle, so that the compiler knows it to be the same in a whole warp.
  asm volatile("shfl.sync.idx.b32 %0, %1, 0, 31, -1;" : "=r"(warpgroup) : "r"(warp / 4));
{% endif %}
  const Work work = own_work(ARGUMENTS);
  const index_t batch = work.batch, top = work.tile * TILE_ROWS + warp * 16 + lane / 4;
  Step step = {0, work.first_tile};

  fill_score_rows(ARGUMENTS, shared, SCORE_ROWS_AT, HEAD(step), work.tile, 0, thread);
  fill_value_rows(ARGUMENTS, shared, VALUE_ROWS_AT, HEAD(step), work.tile, 0, thread);
  copy_columns(ARGUMENTS, shared, 0, work, step, thread);
{% if not by_key %}
  const float lse[2] = {load_lse(ARGUMENTS, batch, top), load_lse(ARGUMENTS, batch, top + 8)};
  const float delta[2] = {load_delta(ARGUMENTS, batch, top), load_delta(ARGUMENTS, batch, top + 8)};
{% endif %}
{% for acc, size, _, _ in results %}
  float {{ acc }}[{{ size // 2 }}];
  UNROLL for (int e = 0; e < {{ size // 2 }}; e++) {{ acc }}[e] = 0;
  {% if is_hopper %}
  PIN({{ acc }}, {{ size // 2 }});
  {% endif %}
{% endfor %}
{% if holds_rows %}
  AWAIT_COPIES(0);
  {% for tile in (score_rows, value_rows) %}
  uint4 {{ tile.name }}[{{ tile.chunks // 2 }}];
  UNROLL for (int slice = 0; slice < {{ tile.chunks // 2 }}; slice++) {{ tile.name }}[slice] = {{ tile.name }}_fragment({{ tile.name | upper }}_AT, warp * 16, slice);
  {% endfor %}
{% endif %}

  uint buffer = 0;
  _Pragma("unroll 1") do {
    float weights[SCORES], gradients[SCORES];
    AWAIT_COPIES(0);
{% if is_hopper %}
    WGMMA_FENCE;
{{ multiply("weights", score_rows, score_columns) }}
{{- multiply("gradients", value_rows, value_columns) if has_result }}
{% endif %}
    const Step next = next_step(ARGUMENTS, work, step);
    if (EXISTS(next)) copy_columns(ARGUMENTS, shared, buffer ^ 1, work, next, thread);
{% if is_hopper %}
    WGMMA_WAIT({{ has_result | int }});
    PIN(weights, SCORES);
{% else %}
{{ multiply("weights", score_rows, score_columns) }}
{% endif %}
{{ read_statistic("lse", 0) }}
    EACH_SCORE weights[e] = weight(ARGUMENTS, HEAD(step), ROW(e), COLUMN(e), weights[e], lse[QUERY_OF(e)]);
{% if is_causal or is_ragged %}
    const index_t first_row = work.tile * TILE_ROWS{{ " + warpgroup * 64" if is_hopper }}, first_column = step.tile * TILE_COLUMNS;
    if (IS_HIDDEN(first_row, first_column + TILE_COLUMNS - 1) | IS_HIDDEN(first_row + {{ 63 if is_hopper else "TILE_ROWS - 1" }}, first_column)) {
  {% if target.has_ptx %}
      asm volatile("");  // It stays a branch, which most tiles pass by.
  {% endif %}
      EACH_SCORE weights[e] = IS_HIDDEN(ROW(e), COLUMN(e)) ? 0 : weights[e];
    }
{% endif %}
{{ accumulate("value_acc", "weights", across[1], "VALUE_COLUMNS_AT(buffer)") if has_value_gradient }}
{% if has_result %}
  {% if is_hopper %}
    PIN(weights, SCORES);
    WGMMA_WAIT({{ has_value_gradient | int }});
    PIN(gradients, SCORES);
  {% else %}
{{ multiply("gradients", value_rows, value_columns) }}
  {% endif %}
{{ read_statistic("delta", 1) }}
    EACH_SCORE gradients[e] = SCORE_GRADIENT(weights[e], gradients[e] - delta[QUERY_OF(e)]);
{{ accumulate("acc", "gradients", across[0], "SCORE_COLUMNS_AT(buffer)") }}
{% endif %}
{% if is_hopper %}
    WGMMA_WAIT(0);
  {% for acc, size, _, _ in results %}
    PIN({{ acc }}, {{ size // 2 }});
  {% endfor %}
{% endif %}
    buffer ^= 1, step = next;
  } while (EXISTS(step));

{% for acc, size, width, hook in results %}
  UNROLL for (int lower = 0; lower < 2; lower++)
    UNROLL for (int block = 0; block < {{ size // 8 }}; block += 4) {
      {{ tiles.store_columns(acc ~ " + 4 * block", "top + lower * 8", "block * 8", false, width, hook=hook) | trim | indent(6) }}
    }
{% endfor %}
}
{% endblock %}
