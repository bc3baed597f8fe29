"""Checks and times the CUDA back end. See docs/gpu.md."""
