"""Architectures as data, and the networks built from them. `spec` and `card` do not import PyTorch."""
