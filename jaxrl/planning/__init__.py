"""Memory estimates, compiled shapes and backend selection for a run, and the parity checks."""
