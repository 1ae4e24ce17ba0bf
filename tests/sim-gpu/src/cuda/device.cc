// Devices and their primary contexts. A thread that chose none is on device 0.
#include "common/hardware.h"
#include "common/settings.h"
#include "cuda/driver.h"

namespace simgpu {
namespace {

CUctx_st *const contexts = simgpu_shared.contexts;
thread_local int thread_device = 0;

bool exists(CUdevice device) { return device >= 0 && device < settings().devices; }

}  // namespace

int current_device() { return thread_device; }

}  // namespace simgpu

using namespace simgpu;

CUresult cuDeviceGetCount(int *count) {
  DRIVER_CALL(cuDeviceGetCount, count);
  *count = settings().devices;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  DRIVER_CALL(cuDeviceGet, device, ordinal);
  if (!exists(ordinal)) return finish(call, CUDA_ERROR_INVALID_DEVICE);
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
  DRIVER_CALL(cuDeviceGetName, name, size, device);
  snprintf(name, size, "%s", hardware::kName);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) {
  DRIVER_CALL(cuDeviceGetUuid_v2, uuid, device);
  *uuid = hardware::uuid(device);
  return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem_v2(size_t *bytes, CUdevice device) {
  DRIVER_CALL(cuDeviceTotalMem_v2, bytes, device);
  *bytes = hardware::kMemoryBytes;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
  DRIVER_CALL(cuDeviceGetAttribute, value, which, device);
  if (!exists(device)) return finish(call, CUDA_ERROR_INVALID_DEVICE);
  *value = hardware::attribute(which);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  DRIVER_CALL(cuDevicePrimaryCtxRetain, context, device);
  if (!exists(device)) return finish(call, CUDA_ERROR_INVALID_DEVICE);
  *context = &contexts[device];
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
  DRIVER_CALL(cuDevicePrimaryCtxRelease_v2, device);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
  DRIVER_CALL(cuDevicePrimaryCtxGetState, device, flags, active);
  *flags = 0;
  *active = 1;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  DRIVER_CALL(cuCtxGetCurrent, context);
  *context = &contexts[thread_device];
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  DRIVER_CALL(cuCtxSetCurrent, context);
  thread_device = context ? context - contexts : 0;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
  DRIVER_CALL(cuCtxGetDevice, device);
  *device = thread_device;
  return CUDA_SUCCESS;
}
