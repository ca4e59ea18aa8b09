"""The run directory: its manifest, checkpoints and metrics, and resuming from them."""
