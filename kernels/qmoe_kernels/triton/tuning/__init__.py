"""Letting the device check and choose among the kernels for a layer."""
