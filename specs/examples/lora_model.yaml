description: >
  llama.yaml, with a low-rank adapter (LoRA) beside each product of its layers. The adapters start at zero, so this is
  the same model until lora.yaml has trained them. It needs the hub and text extras.
include: llama.yaml
params: {rank: 8, alpha: 16}

blocks:
  # It replaces llama.yaml's block of this name, which every layer calls.
  project:
    inputs: [x, w]
    operators:
      - y = linear(x, quantized(w, bits=$bits)) + adapter(x, width_in=w.shape[1], width_out=w.shape[0])
    output: y
  adapter:
    inputs: [x]
    params: {width_in: null, width_out: null}
    tensors:
      a: {shape: [$rank, $width_in], trainable: true, data: {random: normal, std: (3 * $width_in) ** -0.5}}
      b: {shape: [$width_out, $rank], trainable: true, data: {fill: 0}}
    operators:
      - y = linear(linear(x, cast(a, to=$precision)) * ($alpha / $rank), cast(b, to=$precision))
    output: y
