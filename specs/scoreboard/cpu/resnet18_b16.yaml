description: ResNet-18 on sixteen images.
include: [resnet18_b1.yaml]
params: {batch: 16}
