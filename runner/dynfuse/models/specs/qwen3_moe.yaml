description: Qwen3-MoE is Qwen3 in which each token goes through a few of many feed-forward networks, its experts.
include: [qwen3.yaml]
params:
  active_experts: 8
  renormalize: false          # whether the shares of a token's experts add up to 1
  experts: separate_experts   # the block that finds their weights

blocks:
  feed_forward:
    inputs: [x]
    params: {layer: null, of: '${prefix}layers.${layer}.mlp'}
    operators:
      - scores = cast(linear(x, "${of}.gate.weight"), to=f32)
      - best, chosen = top_k(scores, k=$active_experts)
      - shares = exp(best - logsumexp([scores, best][i32($renormalize)], axis=-1, keepdims=true))
      - gates, ups, downs = $experts(of="${of}.experts")
      - each = x[:, :, None]
      - hidden = silu(project_by(each, gates, chosen)) * project_by(each, ups, chosen)
      - y = sum(project_by(hidden, downs, chosen) * cast(shares, to=$precision)[..., None], axis=2)
    output: y
  project_by:
    inputs: [x, weights, chosen]
    operators: ['y = gather_linear($activations(x, of=None, sibling=None), rounded(weights), chosen)']
    output: y

  separate_experts:
    params: {of: null}
    operators:
      - gates = $matrices(of="${of}.*.gate_proj")
      - ups = $matrices(of="${of}.*.up_proj")
      - downs = $matrices(of="${of}.*.down_proj")
    output: [gates, ups, downs]
  stacked_experts:
    params: {of: null}
    operators: ['gates, ups = split("${of}.gate_up_proj", parts=2, axis=1)']
    output: [gates, ups, '${of}.down_proj']
