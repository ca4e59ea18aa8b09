"""Generation: a paged cache, the device programs and the host scheduler."""
