"""The launcher for NVIDIA's GPUs, which replays a whole run as one CUDA graph.

OpenCL still compiles the kernels. Its binaries there are PTX, which the driver's CUDA library also loads.
"""
