"""Run a program on many tensors: compiled for the CPU or a GPU, or in torch operations."""
