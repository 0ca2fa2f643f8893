// As much of libcuda as vLLM's extensions need in order to load. Every call answers "no device".
#define NO_DEVICE(name) int name() { return 100; }
NO_DEVICE(cuDriverGetVersion)
NO_DEVICE(cuGetProcAddress_v2)
NO_DEVICE(cuPointerGetAttribute)
NO_DEVICE(cuTensorMapEncodeTiled)
