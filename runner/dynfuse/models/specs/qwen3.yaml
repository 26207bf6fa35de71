description: Qwen3 is Llama with a norm on each head's queries and keys.
include: [llama.yaml]
params:
  windows: null   # for each layer, how many keys a query sees, or null for all

blocks:
  self_attention:
    inputs: [x]
    params: {layer: null, of: '${prefix}layers.${layer}.self_attn'}
    operators:
      - raw_q, raw_k, v = project_heads(x, of=$of, biased=$attention_bias)
      - q = norm(raw_q, of="${of}.q_norm")
      - k = norm(raw_k, of="${of}.k_norm")
      - mixed = attend(rotary_embedding(q, cosines, sines), rotary_embedding(k, cosines, sines), v,
                       window=$windows[$layer])
      - y = project(mixed, of="${of}.o_proj", biased=$attention_bias)
    output: y
