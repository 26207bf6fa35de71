description: >
  Names what is in each photo of a folder, with resnet18.yaml. The photos may have any sizes. For your own, add
  --input photos=FOLDER. It needs the hub and text extras.
include: resnet18.yaml
params: {count: null, height: null, width: null}
batches: {of: [photos], size: 1}
buckets: {height: [16, 8192], width: [16, 8192]}

tensors:
  # cat.jpg is by Stefan van der Walt (CC0), coffee.jpg by Rachel Michetti (CC0), and hopper.jpg by James S. Davis for
  # the US Navy (public domain).
  photos: {shape: [$count, $height, $width, 3], dtype: u8, data: {files: photos}}
  photo: {memory: auxiliary}
  logits: {memory: auxiliary}
  label: {collect: true, show: {text: imagenet_names.json}}
  confidence: {collect: true}

operators:
  # A large photo is shrunk with a filter that takes in every pixel.
  - photo = resize(cast(photos, to=f32), size=[224, 224], mode=bilinear, antialias=true)[0]
  - confidence = max(softmax(cast(logits, to=f32)), axis=-1)
