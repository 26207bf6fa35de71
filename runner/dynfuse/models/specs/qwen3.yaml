description: Qwen3 is Llama with a norm on each head's queries and keys.
include: [llama.yaml]
params:
  windows: null   # for each layer, how many keys a query sees, or null for all

blocks:
  self_attention:
    inputs: [x]
    params: {layer: null, of: '${prefix}layers.${layer}.self_attn'}
    operators:
      - q = norm(split_heads(project(x, of="${of}.q_proj", biased=$attention_bias)), of="${of}.q_norm")
      - k = norm(split_heads(project(x, of="${of}.k_proj", biased=$attention_bias)), of="${of}.k_norm")
      - v = split_heads(project(x, of="${of}.v_proj", biased=$attention_bias))
      - mixed = attend(rotary_embedding(q, cosines, sines), rotary_embedding(k, cosines, sines), v,
                       window=$windows[$layer])
      - y = project(mixed, of="${of}.o_proj", biased=$attention_bias)
    output: y
