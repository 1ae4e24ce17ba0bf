// Kernels of NVIDIA's libraries, which launch through the driver and never through libcudart.
#pragma once
#include "common/driver_link.h"

namespace simgpu {

inline CUfunction library_kernel(const char *name) {
  DRIVER(cuInit)(0);
  CUmodule module = nullptr;
  CUfunction function = nullptr;
  DRIVER(cuModuleLoadData)(&module, name);
  DRIVER(cuModuleGetFunction)(&function, module, name);
  return function;
}

}  // namespace simgpu
