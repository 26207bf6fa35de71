"""Windows: pooling and direct convolution, whose neighbouring results share inputs."""
