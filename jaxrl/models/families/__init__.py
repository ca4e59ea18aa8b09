"""One module for each model family. `models/registry.py` lists them."""
