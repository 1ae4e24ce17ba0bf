// What every entry point of the runtime needs. The runtime is a thin layer over the driver.
#pragma once
#include <cuda_runtime_api.h>

#include "common/api_call.h"
#include "common/driver_link.h"

namespace simgpu {

inline thread_local cudaError_t last_error = cudaSuccess;

inline Shared &initialized_driver() {
  Shared &driver = shared();
  if (!driver.initialized.load(std::memory_order_acquire)) DRIVER(cuInit)(0);
  return driver;
}

// The two APIs give the errors that can arise here the same numbers.
inline cudaError_t finish(ApiCall &call, CUresult result) {
  const auto error = static_cast<cudaError_t>(result);
  if (error != cudaSuccess && error != cudaErrorNotReady) last_error = error;
  call.result = error;
  return error;
}

}  // namespace simgpu

// Each opens the traced call `call`. The variadic arguments fill CUPTI's parameter struct.
#define RUNTIME_CALL_WITH(id, params, kernel_name)                                \
  simgpu::ApiCall call(simgpu::initialized_driver(), CUPTI_CB_DOMAIN_RUNTIME_API, \
                       CUPTI_RUNTIME_TRACE_CBID_##id, __func__, params, kernel_name)
#define RUNTIME_LAUNCH_CALL(id, kernel_name, ...) \
  const id##_params params{__VA_ARGS__};          \
  RUNTIME_CALL_WITH(id, &params, kernel_name)
#define RUNTIME_CALL(id, ...) RUNTIME_LAUNCH_CALL(id, nullptr, __VA_ARGS__)
#define RUNTIME_CALL_WITHOUT_PARAMS(id) RUNTIME_CALL_WITH(id, nullptr, nullptr)
