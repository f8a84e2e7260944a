"""The fused CPU back end: one native call a step, on PyTorch's own threads."""
