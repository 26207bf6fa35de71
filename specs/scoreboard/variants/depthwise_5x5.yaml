description: A wider, strided depthwise convolution.
include: [../depthwise.yaml]
params: {window: 5, stride: 2}
