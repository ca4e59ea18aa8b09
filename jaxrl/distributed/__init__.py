"""The device mesh, collectives, multi-host coordination and signal handling."""
