"""Triton kernels for the encoder. Only `selection` can be imported where Triton is not installed."""
