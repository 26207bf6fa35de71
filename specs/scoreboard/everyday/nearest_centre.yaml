description: The assignment step of k-means.
params: {rows: 100000, clusters: 512, dimensions: 8}
tensors:
  points: {shape: [$rows, $dimensions], dtype: f32, data: {random: normal}}
  centres: {shape: [$clusters, $dimensions], dtype: f32, data: {random: normal}}
  nearest: {memory: core}
operators:
  - nearest = argmin(sum((points[:, None] - centres[None]) ** 2, axis=-1), axis=1)
