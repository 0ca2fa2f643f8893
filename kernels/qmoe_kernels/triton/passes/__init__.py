"""The small kernels before, after and beside the main loop."""
