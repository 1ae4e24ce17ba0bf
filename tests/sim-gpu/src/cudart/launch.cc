// Kernel registration, as nvcc's generated code performs it, and launches.
#include <mutex>
#include <unordered_map>
#include <vector>

#include "common/hardware.h"
#include "cudart/runtime.h"

using namespace simgpu;

namespace {

// A kernel is known by the address of its host stub and is loaded on its first use.
class Kernel {
 public:
  const char *name = nullptr;

  CUfunction function() {
    if (CUfunction known = loaded_.load(std::memory_order_acquire); known || !name) return known;
    CUfunction function = nullptr;
    DRIVER(cuModuleGetFunction)(&function, nullptr, name);
    return loaded_ = function;
  }

 private:
  std::atomic<CUfunction> loaded_{nullptr};
};

// An unregistered stub gives a kernel without a name, which the driver refuses.
Kernel &kernel_of(const void *stub) {
  static std::mutex mutex;
  static auto &kernels = *new std::unordered_map<const void *, Kernel>;
  const std::lock_guard lock(mutex);
  return kernels[stub];
}

struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
};

// A stack, because the arguments of one <<<>>> launch may contain another.
thread_local std::vector<Configuration> configurations;

CUlaunchConfig driver_config(const cudaLaunchConfig_t &config) {
  return {config.gridDim.x,
          config.gridDim.y,
          config.gridDim.z,
          config.blockDim.x,
          config.blockDim.y,
          config.blockDim.z,
          unsigned(config.dynamicSmemBytes),
          config.stream};
}

}  // namespace

extern "C" {

void **__cudaRegisterFatBinary(void *image) { return new void *(image); }
void __cudaRegisterFatBinaryEnd(void **) {}
void __cudaUnregisterFatBinary(void **handle) { delete handle; }
char __cudaInitModule(void **) { return 1; }
void __cudaRegisterVar(void **, char *, char *, const char *, int, size_t, int, int) {}

void __cudaRegisterFunction(void **, const char *stub, char *, const char *name, int, uint3 *,
                            uint3 *, dim3 *, dim3 *, int *) {
  kernel_of(stub).name = name;
}

cudaError_t __cudaGetKernel(cudaKernel_t *kernel, const void *stub) {
  *kernel = static_cast<cudaKernel_t>(const_cast<void *>(stub));
  return cudaSuccess;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                     cudaStream_t stream) {
  configurations.push_back({grid, block, shared_bytes, stream});
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes,
                                       cudaStream_t *stream) {
  if (configurations.empty()) return cudaErrorMissingConfiguration;
  const Configuration top = configurations.back();
  configurations.pop_back();
  *grid = top.grid;
  *block = top.block;
  *shared_bytes = top.shared_bytes;
  *stream = top.stream;
  return cudaSuccess;
}

}  // extern "C"

// Defines the launches once plainly and once as `_ptsz` twins. `__cudaLaunchKernel` has the
// instructions of the real one: an empty frame and a jump.
#define LAUNCHES(twin)                                                                             \
  extern "C" cudaError_t cudaLaunchKernel##twin(const void *stub, dim3 grid, dim3 block,           \
                                                void **arguments, size_t shared_bytes,             \
                                                cudaStream_t stream) {                             \
    Kernel &kernel = kernel_of(stub);                                                              \
    RUNTIME_LAUNCH_CALL(cudaLaunchKernel##twin##_v7000, kernel.name, stub, grid, block, arguments, \
                        shared_bytes, stream);                                                     \
    return finish(call, DRIVER_LIKE(cuLaunchKernel, cuLaunchKernel##twin)(                         \
                            kernel.function(), grid.x, grid.y, grid.z, block.x, block.y, block.z,  \
                            shared_bytes, stream, arguments, nullptr));                            \
  }                                                                                                \
  extern "C" [[gnu::naked]] void __cudaLaunchKernel##twin() {                                      \
    asm("push %rbp; mov %rsp, %rbp; pop %rbp; jmp cudaLaunchKernel" #twin "@PLT");                 \
  }                                                                                                \
  extern "C" cudaError_t cudaLaunchCooperativeKernel##twin(                                        \
      const void *stub, dim3 grid, dim3 block, void **arguments, size_t shared_bytes,              \
      cudaStream_t stream) {                                                                       \
    Kernel &kernel = kernel_of(stub);                                                              \
    RUNTIME_LAUNCH_CALL(cudaLaunchCooperativeKernel##twin##_v9000, kernel.name, stub, grid, block, \
                        arguments, shared_bytes, stream);                                          \
    return finish(call, DRIVER_LIKE(cuLaunchCooperativeKernel, cuLaunchCooperativeKernel##twin)(   \
                            kernel.function(), grid.x, grid.y, grid.z, block.x, block.y, block.z,  \
                            shared_bytes, stream, arguments));                                     \
  }                                                                                                \
  extern "C" cudaError_t cudaLaunchKernelExC##twin(const cudaLaunchConfig_t *config,               \
                                                   const void *stub, void **arguments) {           \
    Kernel &kernel = kernel_of(stub);                                                              \
    RUNTIME_LAUNCH_CALL(cudaLaunchKernelExC##twin##_v11060, kernel.name, config, stub, arguments); \
    const CUlaunchConfig converted = driver_config(*config);                                       \
    return finish(call, DRIVER_LIKE(cuLaunchKernelEx, cuLaunchKernelEx##twin)(                     \
                            &converted, kernel.function(), arguments, nullptr));                   \
  }

LAUNCHES()
LAUNCHES(_ptsz)

cudaError_t cudaFuncSetAttribute(const void *stub, cudaFuncAttribute which, int value) {
  RUNTIME_CALL(cudaFuncSetAttribute_v9000, stub, which, value);
  return finish(call, DRIVER(cuFuncSetAttribute)(kernel_of(stub).function(),
                                                 CUfunction_attribute(which), value));
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, const void *stub) {
  RUNTIME_CALL(cudaFuncGetAttributes_v3020, attributes, stub);
  *attributes = {};
  attributes->maxThreadsPerBlock = hardware::attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
  attributes->numRegs = hardware::kRegistersPerThread;
  attributes->ptxVersion = attributes->binaryVersion =
      10 * hardware::attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *stub,
                                                          int block_size, size_t shared_bytes) {
  RUNTIME_CALL(cudaOccupancyMaxActiveBlocksPerMultiprocessor_v6050, blocks, stub, block_size,
               shared_bytes);
  return finish(call, DRIVER(cuOccupancyMaxActiveBlocksPerMultiprocessor)(
                          blocks, kernel_of(stub).function(), block_size, shared_bytes));
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *stub,
                                                                   int block_size,
                                                                   size_t shared_bytes,
                                                                   unsigned flags) {
  RUNTIME_CALL(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags_v7000, blocks, stub,
               block_size, shared_bytes, flags);
  return finish(call, DRIVER(cuOccupancyMaxActiveBlocksPerMultiprocessor)(
                          blocks, kernel_of(stub).function(), block_size, shared_bytes));
}
