"""Helpers with no dependency on JAX or on the rest of jaxrl."""
