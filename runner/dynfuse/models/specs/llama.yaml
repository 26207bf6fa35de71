description: Llama 1 to 3, and the models that have its architecture, such as SmolLM2.
include: [decoder.yaml, rotary.yaml]
params: {attention_bias: false, mlp_bias: false}
# Older checkpoints store the rotary frequencies, which are computed here. A GGUF file's divisors are a param.
# Of siblings whose inputs have equal scales, only the first one's is read.
weights:
  file: $weights
  dtype: $precision
  strict: true
  ignore: ['*.rotary_emb.inv_freq', rope_freqs.weight, '*.${input_scale}']

blocks:
  self_attention:
    inputs: [x]
    params: {layer: null, of: '${prefix}layers.${layer}.self_attn'}
    operators:
      - q, k, v = project_heads(x, of=$of, biased=$attention_bias)
      - mixed = attend(rotary_embedding(q, cosines, sines), rotary_embedding(k, cosines, sines), v, window=None)
      - y = project(mixed, of="${of}.o_proj", biased=$attention_bias)
    output: y
  feed_forward:
    inputs: [x]
    params: {layer: null, of: '${prefix}layers.${layer}.mlp'}
    operators:
      - gate = silu(project(x, of="${of}.gate_proj", biased=$mlp_bias))
      - up = project(x, of="${of}.up_proj", sibling="${of}.gate_proj", biased=$mlp_bias)
      - y = project(gate * up, of="${of}.down_proj", biased=$mlp_bias)
    output: y
  layer:
    inputs: [x]
    params: {of: '${prefix}layers.${index}'}
    operators:
      - h = x + self_attention(norm(x, of="${of}.input_layernorm"), layer=$index)
      - y = h + feed_forward(norm(h, of="${of}.post_attention_layernorm"), layer=$index)
    output: y

operators:
  - cosines, sines = rotations(positions)
  - hidden = layer(embed(tokens, of="${prefix}embed_tokens"), repeat=$layers)
  - logits = unembed(norm(last_token(hidden), of="${prefix}norm"))
