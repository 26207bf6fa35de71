description: ResNet-50 on one image, where launches and small grids set the time.
include: [resnet50_b64.yaml]
params: {batch: 1}
