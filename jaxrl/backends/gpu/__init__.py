"""Mosaic GPU kernels for NVIDIA GPUs, from Ampere on."""
