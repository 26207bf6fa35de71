description: Softmax over short rows of odd length.
include: [../softmax.yaml]
params: {batch: 1024, columns: 77}
