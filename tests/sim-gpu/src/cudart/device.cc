// Devices, versions and errors.
#include <utility>

#include "common/hardware.h"
#include "cudart/runtime.h"

using namespace simgpu;

namespace {

thread_local int thread_device = 0;

cudaDeviceProp describe(int device) {
  using hardware::attribute;
  cudaDeviceProp p{};
  strcpy(p.name, hardware::kName);
  p.uuid = hardware::uuid(device);
  p.pciBusID = device;
  p.totalGlobalMem = hardware::kMemoryBytes;
  p.major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  p.minor = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  p.multiProcessorCount = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  p.warpSize = attribute(CU_DEVICE_ATTRIBUTE_WARP_SIZE);
  p.maxThreadsPerBlock = attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
  p.maxThreadsPerMultiProcessor = attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR);
  p.maxBlocksPerMultiProcessor = attribute(CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR);
  for (int i = 0; i < 3; i++) {
    p.maxThreadsDim[i] = attribute(CUdevice_attribute(CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X + i));
    p.maxGridSize[i] = attribute(CUdevice_attribute(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X + i));
  }
  p.regsPerBlock = attribute(CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK);
  p.regsPerMultiprocessor = attribute(CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR);
  p.sharedMemPerBlock = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK);
  p.sharedMemPerBlockOptin = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  p.sharedMemPerMultiprocessor =
      attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR);
  p.l2CacheSize = attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
  p.memoryBusWidth = attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH);
  p.unifiedAddressing = attribute(CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING);
  p.concurrentKernels = attribute(CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS);
  p.cooperativeLaunch = attribute(CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH);
  return p;
}

}  // namespace

cudaError_t cudaGetDeviceCount(int *count) {
  RUNTIME_CALL(cudaGetDeviceCount_v3020, count);
  return finish(call, DRIVER(cuDeviceGetCount)(count));
}

cudaError_t cudaGetDevice(int *device) {
  RUNTIME_CALL(cudaGetDevice_v3020, device);
  *device = thread_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  RUNTIME_CALL(cudaSetDevice_v3020, device);
  CUcontext context;
  if (const CUresult error = DRIVER(cuDevicePrimaryCtxRetain)(&context, device)) {
    return finish(call, error);
  }
  thread_device = device;
  return finish(call, DRIVER(cuCtxSetCurrent)(context));
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int ordinal) {
  RUNTIME_CALL(cudaGetDeviceProperties_v12000, properties, ordinal);
  CUdevice device;
  if (const CUresult error = DRIVER(cuDeviceGet)(&device, ordinal)) return finish(call, error);
  *properties = describe(device);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr which, int device) {
  RUNTIME_CALL(cudaDeviceGetAttribute_v5000, value, which, device);
  return finish(call, DRIVER(cuDeviceGetAttribute)(value, CUdevice_attribute(which), device));
}

cudaError_t cudaDeviceCanAccessPeer(int *possible, int device, int peer) {
  RUNTIME_CALL(cudaDeviceCanAccessPeer_v4000, possible, device, peer);
  *possible = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  RUNTIME_CALL_WITHOUT_PARAMS(cudaDeviceSynchronize_v3020);
  return finish(call, DRIVER(cuCtxSynchronize)());
}

extern "C" cudaError_t cudaProfilerStart() {
  RUNTIME_CALL_WITHOUT_PARAMS(cudaProfilerStart_v4000);
  return cudaSuccess;
}

extern "C" cudaError_t cudaProfilerStop() {
  RUNTIME_CALL_WITHOUT_PARAMS(cudaProfilerStop_v4000);
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version) {
  return cudaError_t(DRIVER(cuDriverGetVersion)(version));
}

cudaError_t cudaRuntimeGetVersion(int *version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **entry, unsigned version,
                                             unsigned long long flags,
                                             cudaDriverEntryPointQueryResult *status) {
  RUNTIME_CALL(cudaGetDriverEntryPointByVersion_v12050, name, entry, version, flags, status);
  CUdriverProcAddressQueryResult found;
  const CUresult result = DRIVER(cuGetProcAddress_v2)(name, entry, version, flags, &found);
  if (status) *status = cudaDriverEntryPointQueryResult(found);
  return finish(call, result);
}

cudaError_t cudaGetLastError() {
  RUNTIME_CALL_WITHOUT_PARAMS(cudaGetLastError_v3020);
  call.result = last_error;
  return std::exchange(last_error, cudaSuccess);
}

cudaError_t cudaPeekAtLastError() {
  RUNTIME_CALL_WITHOUT_PARAMS(cudaPeekAtLastError_v3020);
  call.result = last_error;
  return last_error;
}

const char *cudaGetErrorName(cudaError_t error) {
  switch (error) {
#define X(code) \
  case code: return #code;
#include "runtime_errors.inc"
#undef X
    default: return "unrecognized error code";
  }
}

const char *cudaGetErrorString(cudaError_t error) { return cudaGetErrorName(error); }
