// What every entry point of the driver needs.
#pragma once
#include "common/api_call.h"

extern "C" simgpu::Shared simgpu_shared;

namespace simgpu {

// False before cuInit, and in a child that was forked after it.
bool driver_usable();

// The device of the calling thread's context.
int current_device();

inline CUresult finish(ApiCall &call, CUresult result) {
  call.result = result;
  return result;
}

}  // namespace simgpu

// Opens the traced call `call`. The variadic arguments fill CUPTI's parameter struct.
#define DRIVER_LAUNCH_CALL(name, kernel_name, ...)                                                \
  if (!simgpu::driver_usable()) return CUDA_ERROR_NOT_INITIALIZED;                                \
  const name##_params params{__VA_ARGS__};                                                        \
  simgpu::ApiCall call(simgpu_shared, CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_DRIVER_TRACE_CBID_##name, \
                       #name, &params, kernel_name)
#define DRIVER_CALL(name, ...) DRIVER_LAUNCH_CALL(name, nullptr, __VA_ARGS__)
