description: MobileNetV2 on one image, where launches and small grids set the time.
include: [mobilenetv2_b64.yaml]
params: {batch: 1}
