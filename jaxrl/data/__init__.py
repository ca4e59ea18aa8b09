"""Datasets, chat templates and images. Imports no JAX."""
