description: ResNet-50 with its channels first.
include: [../resnet50_b64.yaml]
params: {layout: nchw, channel_axis: 1, pixel_axes: [2, 3]}
tensors:
  image: {shape: [$batch, 3, $size, $size], dtype: $precision, data: {random: normal}}
