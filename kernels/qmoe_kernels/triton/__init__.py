"""The kernels for NVIDIA and AMD GPUs. docs/gpu.md describes them."""
