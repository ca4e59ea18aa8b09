"""The decoder, the vision encoder, the model families, and checkpoint loading and export."""
