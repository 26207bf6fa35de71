"""What is measured: the scoreboard's rows, their data, and the same computations in PyTorch."""
