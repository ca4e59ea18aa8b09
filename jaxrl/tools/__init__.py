"""Tool calls and environments for multi-turn episodes. Imports no JAX."""
