"""Flax NNX layers and their specs. They run under `shard_map`, on any backend."""
