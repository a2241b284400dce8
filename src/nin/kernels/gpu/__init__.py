"""Fused Triton kernels for NVIDIA GPUs. `choose.py` is the way in, and imports Triton only if it may be used."""
