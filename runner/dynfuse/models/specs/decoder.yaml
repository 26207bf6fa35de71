description: >
  What every family of decoders shares: the inputs of a step, a paged cache of keys and values, and common blocks.
  A step reads `length` tokens in each of its rows, and gives the `logits` that follow one token of each row.
include: [scaled_codes.yaml]
params:
  rows: null
  length: null
  page: 32          # tokens in a page of the cache
  context: 4096     # the most tokens in a sequence, a multiple of `page`
  pool: $context // $page   # pages in the cache, which all sequences share
  precision: bf16
  bits: 16
  table_bits: maximum($bits, 8)   # of the embeddings and the head, which lose too much at 4
  # The rest come from the checkpoint.
  weights: null
  prefix: model.    # what the names of the weights start with
  head: lm_head.weight
  layers: null
  key_heads: null
  head_size: null
  eps: 1e-6
  matrices: stored_weights   # the blocks that give a layer its weights, and its input
  activations: plain_inputs

tensors:
  tokens: {shape: [$rows, $length], dtype: i64}
  starts: {shape: [$rows], dtype: i64}                   # the position of each row's first token
  pages: {shape: [$rows, $context // $page], dtype: i32}  # each row's page table
  last: {shape: [$rows], dtype: i64}                     # which token of each row gives its logits
  logits: {memory: core}

operators:
  - positions = starts[:, None] + arange(stop=tokens.shape[1])
  - slots = gather_elements(pages, positions // $page, axis=1) * $page + cast(positions % $page, to=i32)

blocks:
  # Products of weights that have offsets are calibrated on a little text when the model is loaded.
  rounded:
    inputs: [w]
    operators: ['y = quantized(w, bits=$bits, offsets=$bits == 4)']
    output: y
  embed:
    inputs: [tokens]
    params: {of: null}
    operators: ['y = quantized("${of}.weight", bits=$table_bits)[tokens]']
    output: y
  # In bf16, the best logits would often tie.
  unembed:
    inputs: [x]
    operators: ['y = cast(linear(x, quantized("$head", bits=$table_bits)), to=f32)']
    output: y
  stored_weights:
    params: {of: null}
    output: '${of}.weight'
  plain_inputs:
    inputs: [x]
    params: {of: null, sibling: null}
    output: x
  # `sibling` is the first layer that reads the same input.
  project:
    inputs: [x]
    params: {of: null, sibling: $of, biased: false}
    operators:
      - y = linear($activations(x, of=$of, sibling=$sibling), rounded($matrices(of=$of)),
                   bias=[None, "${of}.bias"][i32($biased)])
    output: y
  project_heads:
    inputs: [x]
    params: {of: null, biased: false}
    operators:
      - q = split_heads(project(x, of="${of}.q_proj", biased=$biased))
      - k = split_heads(project(x, of="${of}.k_proj", sibling="${of}.q_proj", biased=$biased))
      - v = split_heads(project(x, of="${of}.v_proj", sibling="${of}.q_proj", biased=$biased))
    output: [q, k, v]
  norm:
    inputs: [x]
    params: {of: null}
    operators: ['y = rms_norm(x, "${of}.weight", eps=$eps)']
    output: y
  split_heads:
    inputs: [x]
    operators: ['y = reshape(x, shape=x.shape[:2] + [-1, $head_size])']
    output: y

  # Writes this step's keys or values into the pool, and gives each row all those of its sequence.
  cached:
    inputs: [x]
    tensors:
      cache: {shape: [$pool * $page, $key_heads, $head_size], dtype: $precision, memory: auxiliary, next: written}
    operators:
      - written = scatter_nd(cache, slots[:, :, None], x)
      - own = reshape(written, shape=[$pool, $page, $key_heads, $head_size])[pages]
      - y = transpose(reshape(own, shape=[x.shape[0], -1, $key_heads, $head_size]), perm=[0, 2, 1, 3])
    output: y
  # Takes [rows, length, heads, head_size], and gives [rows, length, heads * head_size].
  attend:
    inputs: [q, k, v]
    params: {window: null, scale: $head_size ** -0.5}
    operators:
      - queries = transpose(q, perm=[0, 2, 1, 3])
      - mixed = attention(queries, cached(k), cached(v), offset=starts, causal=true, window=$window, scale=$scale)
      - y = reshape(transpose(mixed, perm=[0, 2, 1, 3]), shape=q.shape[:2] + [-1])
    output: y

  # A row of one token needs no gather.
  last_token:
    inputs: [x]
    operators: ['y = gather_last(x, repeat=i32(x.shape[1] > 1))[:, 0]']
    output: y
  gather_last:
    inputs: [x]
    operators:
      - y = gather_elements(x, broadcast(last[:, None, None], shape=[x.shape[0], 1, x.shape[2]]), axis=1)
    output: y
