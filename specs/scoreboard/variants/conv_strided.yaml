description: A strided convolution with few output pixels.
include: [../conv_residual.yaml]
params: {size: 14, channels: 256, stride: 2}
