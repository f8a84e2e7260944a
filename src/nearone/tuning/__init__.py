"""Which settings to train with, measured on the workload itself."""
