"""The fused GPU back end: Triton kernels over a table of addresses, with no host wait."""
