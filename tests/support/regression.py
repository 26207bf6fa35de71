"""A spec that learns a slope from a few examples, and the same steps in NumPy."""

import numpy as np

X = np.float32([1, -2, 3, 1, 2, -1, 2, -3, 1, 2, 3, -1, 2])
Y = 2 * X + np.float32([0.5, 0, -0.5, 1, 0, 0.5, -1, 0, 0.5, 0, 1, -0.5, 0.25])
#: Ten examples to train on, in batches of 4, 4 and 2. It diverges at a rate of 100.
SLOPE = f"""
    params: {{rate: 0.01, epochs: 6}}
    steps: {{epochs: $epochs}}
    batches: {{of: [x, y], size: 4, validation: 0.23}}
    train: {{loss: loss, optimizer: sgd, lr: $rate}}
    tensors:
      x: {{dtype: f32, data: {{values: {X.tolist()}}}}}
      y: {{dtype: f32, data: {{values: {Y.tolist()}}}}}
      w: {{shape: [], trainable: true, data: {{fill: 0}}}}
      fit: {{metric: max}}
      loss: {{metric: min}}
    operators:
      - error = x * w - y
      - squared = error * error
      - loss = mean(squared)
      - fit = mean(1 / (1 + abs(error)))
"""


def losses(rate=0.01, epochs=6):
    """In each step, over each epoch, and in each validation."""
    w, steps, means, validations = 0.0, [], [], []
    for _ in range(epochs):
        squares = []
        for batch in (slice(0, 4), slice(4, 8), slice(8, 10)):
            error = X[batch].astype(float) * w - Y[batch]
            squares += list(error**2)
            steps.append(np.mean(error**2))
            w -= rate * np.mean(2 * error * X[batch])
        means.append(np.mean(squares))
        validations.append(np.mean((X[10:].astype(float) * w - Y[10:]) ** 2))
    return steps, means, validations
