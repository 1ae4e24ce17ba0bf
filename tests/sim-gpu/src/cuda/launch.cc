// Modules, functions and kernel launches. Code is never read: a function is its name.
#include <algorithm>
#include <string>

#include "common/hardware.h"
#include "cuda/fill.h"
#include "cuda/timeline.h"

struct CUmod_st {};

// Never freed, because CUPTI's records point at the name.
struct CUfunc_st {
  std::string name;
  size_t fill_element_size;
};

namespace simgpu {
namespace {

CUmod_st any_module;

const char *name_of(CUfunction function) { return function ? function->name.c_str() : nullptr; }

CUresult launch(CUfunction function, std::array<unsigned, 3> grid, std::array<unsigned, 3> block,
                unsigned shared_bytes, CUstream stream, void **arguments) {
  if (!function) return CUDA_ERROR_INVALID_HANDLE;
  const uint64_t threads = uint64_t(block[0]) * block[1] * block[2];
  if (!grid[0] || !grid[1] || !grid[2] || !threads ||
      threads > hardware::attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  const Command command{{Work::Kind::kernel, name_of(function), grid, block, shared_bytes}};
  if (submit(stream, &command) && function->fill_element_size && arguments) {
    run_fill(function->fill_element_size, arguments);
  }
  return CUDA_SUCCESS;
}

}  // namespace
}  // namespace simgpu

using namespace simgpu;

CUresult cuModuleLoad(CUmodule *module, const char *path) {
  DRIVER_CALL(cuModuleLoad, module, path);
  *module = &any_module;
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  DRIVER_CALL(cuModuleLoadData, module, image);
  *module = &any_module;
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
  DRIVER_CALL(cuModuleUnload, module);
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  DRIVER_CALL(cuModuleGetFunction, function, module, name);
  *function = new CUfunc_st{name, fill_element_size(name)};
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction function) {
  DRIVER_CALL(cuFuncGetAttribute, value, which, function);
  switch (which) {
    case CU_FUNC_ATTRIBUTE_NUM_REGS: *value = hardware::kRegistersPerThread; break;
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
      *value = hardware::attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
      break;
    default: *value = 0;
  }
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
  DRIVER_CALL(cuFuncSetAttribute, function, which, value);
  return CUDA_SUCCESS;
}

CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) {
  DRIVER_CALL(cuFuncSetCacheConfig, function, config);
  return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction function,
                                                     int block_size, size_t shared_bytes) {
  DRIVER_CALL(cuOccupancyMaxActiveBlocksPerMultiprocessor, blocks, function, block_size,
              shared_bytes);
  if (block_size <= 0) return finish(call, CUDA_ERROR_INVALID_VALUE);
  *blocks = std::min(
      hardware::attribute(CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR),
      hardware::attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR) / block_size);
  return CUDA_SUCCESS;
}

// Defines the launches once plainly and once as `_ptsz` twins.
#define LAUNCHES(twin, stream_of)                                                                 \
  extern "C" CUresult cuLaunchKernel##twin(                                                       \
      CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,       \
      unsigned bz, unsigned shared_bytes, CUstream stream, void **arguments, void **extra) {      \
    DRIVER_LAUNCH_CALL(cuLaunchKernel##twin, name_of(function), function, gx, gy, gz, bx, by, bz, \
                       shared_bytes, stream, arguments, extra);                                   \
    return finish(call, launch(function, {gx, gy, gz}, {bx, by, bz}, shared_bytes,                \
                               stream_of(stream), arguments));                                    \
  }                                                                                               \
  extern "C" CUresult cuLaunchCooperativeKernel##twin(                                            \
      CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,       \
      unsigned bz, unsigned shared_bytes, CUstream stream, void **arguments) {                    \
    DRIVER_LAUNCH_CALL(cuLaunchCooperativeKernel##twin, name_of(function), function, gx, gy, gz,  \
                       bx, by, bz, shared_bytes, stream, arguments);                              \
    return finish(call, launch(function, {gx, gy, gz}, {bx, by, bz}, shared_bytes,                \
                               stream_of(stream), arguments));                                    \
  }                                                                                               \
  extern "C" CUresult cuLaunchKernelEx##twin(const CUlaunchConfig *config, CUfunction function,   \
                                             void **arguments, void **extra) {                    \
    DRIVER_LAUNCH_CALL(cuLaunchKernelEx##twin, name_of(function), config, function, arguments,    \
                       extra);                                                                    \
    return finish(call, launch(function, {config->gridDimX, config->gridDimY, config->gridDimZ},  \
                               {config->blockDimX, config->blockDimY, config->blockDimZ},         \
                               config->sharedMemBytes, stream_of(config->hStream), arguments));   \
  }

LAUNCHES(, )
LAUNCHES(_ptsz, per_thread)
