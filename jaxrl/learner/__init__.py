"""Gradient accumulation, the mismatch gate and the optimizer step, for any objective."""
