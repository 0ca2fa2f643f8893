"""C++ SIMD kernels for the CPU."""
