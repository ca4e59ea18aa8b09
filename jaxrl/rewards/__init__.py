"""Reward functions and their aggregation. Imports no JAX."""
