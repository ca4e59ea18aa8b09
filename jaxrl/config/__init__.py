"""The typed settings, and the loader for recipes and overrides."""
