description: Gemma 3's language model. Most layers see only a window of keys, and each part has a norm on both sides.
include: [decoder.yaml, rotary.yaml]
params:
  layer_types: null   # for each layer, sliding_attention or full_attention
  window: 4096
  local_theta: 10000
  scale: $head_size ** -0.5
  attention_bias: false
weights:
  file: $weights
  dtype: $precision
  strict: true
  ignore: ['*vision_tower.*', '*multi_modal_projector.*', '*.${input_scale}']

blocks:
  norm:
    inputs: [x]
    params: {of: null}
    operators: ['y = rms_norm(x, 1 + "${of}.weight", eps=$eps)']
    output: y
  full_attention:
    inputs: [q, k, v]
    operators:
      - y = attend(rotary_embedding(q, cosines, sines), rotary_embedding(k, cosines, sines), v,
                   scale=$scale, window=None)
    output: y
  sliding_attention:
    inputs: [q, k, v]
    operators:
      - y = attend(rotary_embedding(q, local_cosines, local_sines), rotary_embedding(k, local_cosines, local_sines), v,
                   scale=$scale, window=$window)
    output: y
  self_attention:
    inputs: [x]
    params: {of: null, type: null}
    operators:
      - raw_q, raw_k, v = project_heads(x, of=$of, biased=$attention_bias)
      - q = norm(raw_q, of="${of}.q_norm")
      - k = norm(raw_k, of="${of}.k_norm")
      - y = project($type(q, k, v), of="${of}.o_proj", biased=$attention_bias)
    output: y
  feed_forward:
    inputs: [x]
    params: {of: null}
    operators:
      - gate = gelu(project(x, of="${of}.gate_proj"), approximate=tanh)
      - y = project(gate * project(x, of="${of}.up_proj", sibling="${of}.gate_proj"), of="${of}.down_proj")
    output: y
  layer:
    inputs: [x]
    params: {of: '${prefix}layers.${index}'}
    operators:
      - attended = self_attention(norm(x, of="${of}.input_layernorm"), of="${of}.self_attn", type=$layer_types[$index])
      - h = x + norm(attended, of="${of}.post_attention_layernorm")
      - fed = feed_forward(norm(h, of="${of}.pre_feedforward_layernorm"), of="${of}.mlp")
      - y = h + norm(fed, of="${of}.post_feedforward_layernorm")
    output: y

operators:
  - cosines, sines = rotations(positions)
  - local_cosines, local_sines = rotations(positions, theta=$local_theta, rope=default_rope, gain=1)
  - embedded = embed(tokens, of="${prefix}embed_tokens")
  - hidden = layer(embedded * sqrt(embedded.shape[-1]), repeat=$layers)
  - logits = unembed(norm(last_token(hidden), of="${prefix}norm"))
