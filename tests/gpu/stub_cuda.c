// A libcuda whose calls succeed and do nothing, with the limits of an H100.
#include <stdint.h>

#define SUCCEEDS(name) int name() { return 0; }
SUCCEEDS(cuCtxGetLimit) SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuCtxSetLimit) SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuFuncSetAttribute) SUCCEEDS(cuFuncSetCacheConfig) SUCCEEDS(cuGetErrorString) SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuOccupancyMaxActiveClusters) SUCCEEDS(cuPointerGetAttributes) SUCCEEDS(cuTensorMapEncodeIm2col)

int64_t launches;

int cuLaunchKernelEx() { launches++; return 0; }
int cuCtxGetCurrent(intptr_t* context) { *context = 1; return 0; }
int cuCtxGetDevice(int* device) { *device = 0; return 0; }
int cuDeviceGet(int* device) { *device = 0; return 0; }
int cuDriverGetVersion(int* version) { *version = 13030; return 0; }
int cuModuleLoadData(intptr_t* module) { *module = 1; return 0; }
int cuModuleGetFunction(intptr_t* function) { *function = 1; return 0; }
int cuPointerGetAttribute(intptr_t* found, int kind, intptr_t pointer) { *found = pointer; return 0; }

// Attribute 0 is the most threads in a block; 16 counts processors, and 97 is the most shared memory.
int cuFuncGetAttribute(int* found, int kind) { *found = kind == 0 ? 1024 : 0; return 0; }
int cuDeviceGetAttribute(int* found, int kind) { *found = kind == 16 ? 132 : kind == 97 ? 232448 : 1; return 0; }

// The limits that the driver's manual gives for a tensor map.
int cuTensorMapEncodeTiled(void* map, int type, uint32_t rank, intptr_t address, const uint64_t* sizes,
                           const uint64_t* strides, const uint32_t* box) {
  int bad = rank > 5 || address % 16;
  for (uint32_t axis = 0; axis < rank; axis++) {
    bad |= sizes[axis] == 0 || sizes[axis] > 1ull << 32 || box[axis] == 0 || box[axis] > 256;
    if (axis + 1 < rank) bad |= strides[axis] % 16 || strides[axis] >= 1ull << 40;
  }
  return bad;
}
