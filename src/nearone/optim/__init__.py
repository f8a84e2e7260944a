"""The public optimizers, each a thin preset over one shared step."""
