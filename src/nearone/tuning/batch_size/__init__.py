"""Measuring the critical batch size (docs/batch-size.md)."""
