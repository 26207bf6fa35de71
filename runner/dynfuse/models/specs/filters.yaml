description: >
  Finds the least likely token of each row that top_k, and then top_p, leave to be drawn.
  Of equal logits, the lower token counts as the likelier. Steps in which no row has a filter skip this spec.
params: {rows: null, vocabulary: null, dtype: f32}

tensors:
  logits: {shape: [$rows, $vocabulary], dtype: $dtype}
  sharpness: {shape: [$rows], dtype: f32}   # 1 / temperature
  top_k: {shape: [$rows], dtype: i64}
  tail: {shape: [$rows], dtype: f32}        # 1 - top_p
  floor_logits: {memory: core}
  floor_tokens: {memory: core}

operators:
  - ordered, order = sort(logits, descending=true)
  - gaps = cast(ordered, to=f32) - cast(ordered[:, :1], to=f32)
  - is_in_top = arange(stop=$vocabulary) < top_k[:, None]
  - weights = where(is_in_top, exp(gaps * sharpness[:, None]), 0)
  # From the least likely token on, so that rounding loses none of the small weights.
  - rest = cumsum(weights, reverse=true)
  - kept = sum(is_in_top & ((rest > tail[:, None] * rest[:, :1]) | (tail[:, None] == 0)), axis=-1, keepdims=true)
  - rank = maximum(kept - 1, 0)
  - floor_logits = cast(gather_elements(ordered, rank, axis=1)[:, 0], to=f32)
  - floor_tokens = cast(gather_elements(order, rank, axis=1)[:, 0], to=i32)
