description: GPT-2, which has learned positions, layer norms and biases.
include: [decoder.yaml]
params: {prefix: transformer., eps: 1e-5, context: 1024, precision: f16}
# Older checkpoints store the causal mask.
weights: {file: $weights, dtype: $precision, strict: true, ignore: ['*.attn.bias', '*.attn.masked_bias']}

blocks:
  # Its matrices are stored as [in, out].
  project:
    inputs: [x]
    params: {of: null}
    operators: ['y = linear(x, rounded(transpose("${of}.weight", perm=[1, 0])), "${of}.bias")']
    output: y
  norm:
    inputs: [x]
    params: {of: null}
    operators: ['y = layer_norm(x, "${of}.weight", "${of}.bias", eps=$eps)']
    output: y
  layer:
    inputs: [x]
    params: {of: '${prefix}h.${index}'}
    operators:
      - q, k, v = split(split_heads(project(norm(x, of="${of}.ln_1"), of="${of}.attn.c_attn")), parts=3, axis=2)
      - h = x + project(attend(q, k, v, window=None), of="${of}.attn.c_proj")
      - wide = gelu(project(norm(h, of="${of}.ln_2"), of="${of}.mlp.c_fc"), approximate=tanh)
      - y = h + project(wide, of="${of}.mlp.c_proj")
    output: y

operators:
  # The padding of a prompt's last page may lie beyond the last position.
  - placed = "${prefix}wpe.weight"[minimum(positions, "${prefix}wpe.weight".shape[0] - 1)]
  - hidden = layer(embed(tokens, of="${prefix}wte") + placed, repeat=$layers)
  - logits = unembed(norm(last_token(hidden), of="${prefix}ln_f"))
