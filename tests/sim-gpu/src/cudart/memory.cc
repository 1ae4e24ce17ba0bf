// Allocations, copies and memsets.
#include "cudart/runtime.h"

using namespace simgpu;

namespace {

CUdeviceptr address(const void *pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

CUresult allocate_pinned(void **pointer, size_t bytes, unsigned flags) {
  *pointer = nullptr;
  return bytes ? DRIVER(cuMemHostAlloc)(pointer, bytes, flags) : CUDA_SUCCESS;
}

}  // namespace

cudaError_t cudaMalloc(void **pointer, size_t bytes) {
  RUNTIME_CALL(cudaMalloc_v3020, pointer, bytes);
  CUdeviceptr memory = 0;
  const CUresult result = bytes ? DRIVER(cuMemAlloc_v2)(&memory, bytes) : CUDA_SUCCESS;
  *pointer = reinterpret_cast<void *>(memory);
  return finish(call, result);
}

cudaError_t cudaFree(void *pointer) {
  RUNTIME_CALL(cudaFree_v3020, pointer);
  return finish(call, pointer ? DRIVER(cuMemFree_v2)(address(pointer)) : CUDA_SUCCESS);
}

cudaError_t cudaHostAlloc(void **pointer, size_t bytes, unsigned flags) {
  RUNTIME_CALL(cudaHostAlloc_v3020, pointer, bytes, flags);
  return finish(call, allocate_pinned(pointer, bytes, flags));
}

cudaError_t cudaMallocHost(void **pointer, size_t bytes) {
  RUNTIME_CALL(cudaMallocHost_v3020, pointer, bytes);
  return finish(call, allocate_pinned(pointer, bytes, 0));
}

cudaError_t cudaFreeHost(void *pointer) {
  RUNTIME_CALL(cudaFreeHost_v3020, pointer);
  return finish(call, pointer ? DRIVER(cuMemFreeHost)(pointer) : CUDA_SUCCESS);
}

cudaError_t cudaHostRegister(void *pointer, size_t bytes, unsigned flags) {
  RUNTIME_CALL(cudaHostRegister_v4000, pointer, bytes, flags);
  return finish(call, DRIVER(cuMemHostRegister_v2)(pointer, bytes, flags));
}

cudaError_t cudaHostUnregister(void *pointer) {
  RUNTIME_CALL(cudaHostUnregister_v4000, pointer);
  return finish(call, DRIVER(cuMemHostUnregister)(pointer));
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
  RUNTIME_CALL(cudaMemGetInfo_v3020, free, total);
  return finish(call, DRIVER(cuMemGetInfo_v2)(free, total));
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *pointer) {
  RUNTIME_CALL(cudaPointerGetAttributes_v4000, attributes, pointer);
  const auto get = DRIVER(cuPointerGetAttribute);
  *attributes = {};
  CUmemorytype type;
  if (get(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address(pointer))) return cudaSuccess;
  get(&attributes->device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address(pointer));
  attributes->type = type == CU_MEMORYTYPE_HOST ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
  attributes->devicePointer = const_cast<void *>(pointer);
  if (type == CU_MEMORYTYPE_HOST) attributes->hostPointer = attributes->devicePointer;
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, cudaMemcpyKind kind) {
  RUNTIME_CALL(cudaMemcpy_v3020, to, from, bytes, kind);
  return finish(call, DRIVER(cuMemcpy)(address(to), address(from), bytes));
}

cudaError_t cudaMemset(void *to, int value, size_t bytes) {
  RUNTIME_CALL(cudaMemset_v3020, to, value, bytes);
  return finish(call, DRIVER(cuMemsetD8_v2)(address(to), value, bytes));
}

// Defines the transfers once plainly and once as `_ptsz` twins.
#define TRANSFERS(twin, version)                                                                \
  extern "C" cudaError_t cudaMemcpyAsync##twin(void *to, const void *from, size_t bytes,        \
                                               cudaMemcpyKind kind, cudaStream_t stream) {      \
    RUNTIME_CALL(cudaMemcpyAsync##twin##version, to, from, bytes, kind, stream);                \
    switch (kind) {                                                                             \
      case cudaMemcpyHostToDevice:                                                              \
        return finish(call, DRIVER_LIKE(cuMemcpyHtoDAsync_v2, cuMemcpyHtoDAsync_v2##twin)(      \
                                address(to), from, bytes, stream));                             \
      case cudaMemcpyDeviceToHost:                                                              \
        return finish(call, DRIVER_LIKE(cuMemcpyDtoHAsync_v2, cuMemcpyDtoHAsync_v2##twin)(      \
                                to, address(from), bytes, stream));                             \
      case cudaMemcpyDeviceToDevice:                                                            \
        return finish(call, DRIVER_LIKE(cuMemcpyDtoDAsync_v2, cuMemcpyDtoDAsync_v2##twin)(      \
                                address(to), address(from), bytes, stream));                    \
      default:                                                                                  \
        return finish(call, DRIVER_LIKE(cuMemcpyAsync, cuMemcpyAsync##twin)(                    \
                                address(to), address(from), bytes, stream));                    \
    }                                                                                           \
  }                                                                                             \
  extern "C" cudaError_t cudaMemsetAsync##twin(void *to, int value, size_t bytes,               \
                                               cudaStream_t stream) {                           \
    RUNTIME_CALL(cudaMemsetAsync##twin##version, to, value, bytes, stream);                     \
    return finish(call, DRIVER_LIKE(cuMemsetD8Async, cuMemsetD8Async##twin)(address(to), value, \
                                                                            bytes, stream));    \
  }

TRANSFERS(, _v3020)
TRANSFERS(_ptsz, _v7000)
