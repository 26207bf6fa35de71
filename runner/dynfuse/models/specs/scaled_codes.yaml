description: The weights and the inputs of a checkpoint's layers, if it holds them as 8-bit codes with scales.
params:
  format: e4m3              # of the codes, as `dequantize` names it
  codes: e4m3               # the same, as `quantize` names it
  highest_code: 448
  weight_scale: weight_scale   # what the names of the scales end with
  input_scale: input_scale
  scale_block: [0, 0]       # the rows and the columns of weights that share a scale; 0 is for all
  input_group: 0            # the columns of a token that share a computed scale; 0 is for all
  siblings_agree: false     # whether layers that share an input have equal scales for it

blocks:
  coded_weights:
    params: {of: null}
    tensors:
      scales: {dtype: f32, constant: true, data: {file: $weights, key: '${of}.${weight_scale}'}}
    operators:
      - y = scaled_in_blocks("${of}.weight", scales,
                             height=where($scale_block[0], $scale_block[0], "${of}.weight".shape[-2]),
                             width=where($scale_block[1], $scale_block[1], "${of}.weight".shape[-1]))
    output: y
  scaled_in_blocks:
    inputs: [q, scales]
    params: {height: null, width: null}
    operators:
      - grid = reshape(scales, shape=q.shape[:-2] + [ceil(q.shape[-2] / $height), 1, ceil(q.shape[-1] / $width)])
      - spread = broadcast(grid, shape=grid.shape[:-2] + [$height, grid.shape[-1]])
      - by_row = reshape(spread, shape=q.shape[:-2] + [-1, grid.shape[-1]])[..., :q.shape[-2], :]
      - y = dequantize(q, by_row, group=$width, format=$format, to=$precision)
    output: y

  static_inputs:
    inputs: [x]
    params: {of: null, sibling: null}
    operators:
      - scale = ["${of}.${input_scale}", "${sibling}.${input_scale}"][i32($siblings_agree)]
      - y = dequantize(quantize(x, scale, to=$codes), scale, format=$format, to=$precision)
    output: y
  dynamic_inputs:
    inputs: [x]
    params: {of: null, sibling: null}
    operators: ['y = rounded_in_groups(x, width=where($input_group, $input_group, x.shape[-1]))']
    output: y
  rounded_in_groups:
    inputs: [x]
    params: {width: null}
    operators:
      - peaks = max(abs(reshape(x, shape=x.shape[:-1] + [-1, $width])), axis=-1)
      - scales = maximum(cast(peaks, to=f32), 1e-30) / $highest_code
      - q = quantize(x, scales, group=$width, to=$codes)
      - y = dequantize(q, scales, group=$width, format=$format, to=$precision)
    output: y
