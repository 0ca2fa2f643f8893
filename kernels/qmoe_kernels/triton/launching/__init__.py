"""Compiling and starting kernels, for a device or only on paper."""
