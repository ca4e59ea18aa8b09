"""Batch-invariant matmul and attention kernels for each platform, behind one interface."""
