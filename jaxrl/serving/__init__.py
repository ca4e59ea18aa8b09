"""The sampler behind JetStream's interfaces. It requires the extra `jaxrl[serve]`."""
