"""Batch and group norms with a residual and an activation. csrc/norm.h describes the kernels."""
