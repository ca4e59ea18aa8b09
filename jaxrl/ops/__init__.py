"""Backend-independent numerics."""
