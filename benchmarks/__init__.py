"""Benchmarks of jaxrl, TRL and Tunix. Run them from the root of the repository."""
