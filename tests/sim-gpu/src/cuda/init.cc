// Driver start-up, tool injection, symbol look-up and the test counters.
#include <dlfcn.h>
#include <pthread.h>

#include <mutex>

#include "common/settings.h"
#include "cuda/driver.h"

simgpu::Shared simgpu_shared{simgpu::current_device};

namespace simgpu {
namespace {

std::atomic<bool> usable{false};

// The real driver ignores a tool that it cannot load; a test wants to hear of it.
void inject_tool() {
  const char *path = getenv("CUDA_INJECTION64_PATH");
  if (!path || !*path) return;
  void *library = dlopen(path, RTLD_NOW);
  void *entry = library ? dlsym(library, "InitializeInjection") : nullptr;
  if (entry) {
    reinterpret_cast<int (*)()>(entry)();
  } else {
    fprintf(stderr, "simgpu: ignoring CUDA_INJECTION64_PATH: %s\n", dlerror());
  }
}

void initialize() {
  // Recursive, because the injected tool may call cuInit itself.
  static std::recursive_mutex mutex;
  const std::lock_guard lock(mutex);
  if (usable) return;
  settings();
  usable = true;
  pthread_atfork(nullptr, nullptr, [] { usable = false; });
  inject_tool();
  simgpu_shared.initialized = true;
  if (Observer *observer = simgpu_shared.observer) observer->driver_initialized();
}

// The newest revision of an entry point, or its per-thread-stream twin.
void *find_entry_point(const std::string &name, bool per_thread) {
  static void *const self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  // These two keep their first signature under the plain name; `_v2` takes a context.
  const bool revised = name != "cuCtxGetDevice" && name != "cuCtxSynchronize";
  for (const char *revision : {"_v4", "_v3", "_v2", ""}) {
    if (*revision && !revised) continue;
    void *twin = per_thread ? dlsym(self, (name + revision + "_ptsz").c_str()) : nullptr;
    if (twin) return twin;
    if (void *entry = dlsym(self, (name + revision).c_str())) return entry;
  }
  return nullptr;
}

}  // namespace

bool driver_usable() { return usable.load(std::memory_order_relaxed); }

}  // namespace simgpu

extern "C" uint64_t simgpu_count(const char *what) {
#define X(name) \
  if (std::string(what) == #name) return simgpu_shared.count.name;
  SIMGPU_COUNTERS(X)
#undef X
#define X(name) " " #name
  simgpu::fatal(std::string("no counter '") + what + "'; there are" SIMGPU_COUNTERS(X));
#undef X
}

CUresult cuInit(unsigned) {
  if (!simgpu_shared.initialized) simgpu::initialize();
  return simgpu::driver_usable() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuDriverGetVersion(int *version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuGetProcAddress_v2(const char *name, void **entry, int, cuuint64_t flags,
                             CUdriverProcAddressQueryResult *status) {
  *entry = simgpu::find_entry_point(name, flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM);
  if (status) *status = *entry ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char **name) {
  switch (error) {
#define X(code) \
  case code: *name = #code; return CUDA_SUCCESS;
#include "driver_errors.inc"
#undef X
  }
  *name = nullptr;
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult error, const char **text) { return cuGetErrorName(error, text); }

// The simulated driver logs nothing.
CUresult cuLogsRegisterCallback(CUlogsCallback, void *, CUlogsCallbackHandle *handle) {
  if (handle) *handle = nullptr;
  return CUDA_SUCCESS;
}

CUresult cuLogsUnregisterCallback(CUlogsCallbackHandle) { return CUDA_SUCCESS; }
