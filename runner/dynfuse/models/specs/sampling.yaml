description: >
  Draws each row's next token from its logits, and leaves it where the model's next step reads it.
  A block of the vocabulary is drawn first, and then a token of that block, so the logits are read only once.
  Both draws take the greatest of the scores after adding Gumbel noise, which picks as their softmax would.
params: {rows: null, vocabulary: null, dtype: f32, block: 256, burst: 64}

tensors:
  logits: {shape: [$rows, $vocabulary], dtype: $dtype}
  sharpness: {shape: [$rows], dtype: f32}   # 1 / temperature
  seeds: {shape: [$rows], dtype: i64}
  # The least likely token that may be drawn, as filters.yaml finds it.
  floor_logits: {shape: [$rows], dtype: f32}
  floor_tokens: {shape: [$rows], dtype: i32}
  positions: {shape: [$rows], dtype: i64, next: next_positions}   # of the tokens that are drawn
  limits: {shape: [$rows], dtype: i64}      # a row stays at this position, where its pages end
  # Each row's latest tokens, in a ring. The host reads them after each burst.
  drawn: {shape: [$rows, $burst], dtype: i64, next: next_drawn}
  log_probabilities: {shape: [$rows, $burst], dtype: f32, next: next_log_probabilities}
  tokens: {memory: core}
  starts: {memory: core}

blocks:
  # Logits, less the greatest of them, at the row's temperature. Those below the floor are -inf.
  tempered:
    inputs: [x, peak, ids]
    operators:
      - floor = floor_logits[:, None, None]
      - is_kept = (x > floor) | (x == floor) & (ids <= floor_tokens[:, None, None])
      - y = where(is_kept, (x - peak) * sharpness[:, None, None], -inf)
    output: y
  draw:
    inputs: [x, scores]
    operators:
      - noise = -log(-log(random_uniform(seeds + positions, shape=x.shape)))
      - y = argmax(where(isinf(sharpness[:, None]), x, scores + noise), axis=-1, keepdims=true)
    output: y

operators:
  - padded = pad(cast(logits, to=f32), pads=[[0, 0], [0, -$vocabulary % $block]], value=-inf)
  - blocks = reshape(padded, shape=[$rows, -1, $block])
  - ids = reshape(arange(stop=padded.shape[1], dtype=i32), shape=[-1, $block])
  - peaks = max(blocks, axis=-1)
  - totals = sum(exp(blocks - peaks[:, :, None]), axis=-1)
  - masses = sum(exp(tempered(blocks, peaks[:, :, None], ids)), axis=-1)

  - peak = max(peaks, axis=-1, keepdims=true)
  - log_total = log(sum(totals * exp(peaks - peak), axis=-1, keepdims=true))
  - block = draw(peaks, (peaks - peak) * sharpness[:, None] + log(masses))

  - own = gather_nd(blocks, block, batch_dims=1)
  - own_ids = cast(block, to=i32) * $block + arange(stop=$block, dtype=i32)
  - own_peak = max(own, axis=-1, keepdims=true)
  - place = draw(own, tempered(own[:, None], own_peak[:, None], own_ids[:, None])[:, 0])
  - logit = max(where(arange(stop=$block) == place, own, -inf), axis=-1, keepdims=true)

  - tokens = block * $block + place
  - starts = minimum(positions, limits)
  - next_positions = positions + 1
  - next_drawn = update(drawn, tokens, positions % $burst, axis=1)
  - next_log_probabilities = update(log_probabilities, logit - peak - log_total, positions % $burst, axis=1)
