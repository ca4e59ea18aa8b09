"""Threads and processes that run user code with timeouts. Imports no JAX."""
