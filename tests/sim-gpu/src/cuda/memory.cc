// Allocations, copies and memsets. Device memory is host memory that costs nothing until touched.
#include <sys/mman.h>

#include <map>

#include "common/hardware.h"
#include "common/time.h"
#include "cuda/timeline.h"

namespace simgpu {
namespace {

constexpr auto kOnDevice = CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
constexpr auto kPinned = CUPTI_ACTIVITY_MEMORY_KIND_PINNED;
constexpr auto kPageable = CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE;

struct Region {
  size_t bytes;
  CUpti_ActivityMemoryKind kind;
  int device;
};

std::mutex regions_mutex;
// Never destroyed: applications free memory from their own static destructors.
auto &regions = *new std::map<const char *, Region>;
size_t allocated_on_devices = 0;

void *host_pointer(CUdeviceptr address) { return reinterpret_cast<void *>(address); }

Region region_of(const void *pointer) {
  const auto *address = static_cast<const char *>(pointer);
  const std::lock_guard lock(regions_mutex);
  auto next = regions.upper_bound(address);
  if (next != regions.begin()) {
    const auto &[base, region] = *--next;
    if (address < base + region.bytes) return region;
  }
  return {0, kPageable, 0};
}

CUresult allocate(void **pointer, size_t bytes, CUpti_ActivityMemoryKind kind) {
  if (!bytes) return CUDA_ERROR_INVALID_VALUE;
  const std::lock_guard lock(regions_mutex);
  if (kind == kOnDevice && bytes > hardware::kMemoryBytes - allocated_on_devices) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  void *memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
  if (kind == kOnDevice) allocated_on_devices += bytes;
  regions[static_cast<char *>(memory)] = {bytes, kind, current_device()};
  *pointer = memory;
  return CUDA_SUCCESS;
}

CUresult release(void *pointer) {
  const std::lock_guard lock(regions_mutex);
  const auto found = regions.find(static_cast<char *>(pointer));
  if (found == regions.end()) return CUDA_ERROR_INVALID_VALUE;
  if (found->second.kind == kOnDevice) allocated_on_devices -= found->second.bytes;
  munmap(pointer, found->second.bytes);
  regions.erase(found);
  return CUDA_SUCCESS;
}

void copy(void *destination, const void *source, size_t bytes, CUstream stream) {
  if (!bytes) return;
  Command command{{Work::Kind::copy}, destination, source};
  command.work.bytes = bytes;
  command.work.source = region_of(source).kind;
  command.work.destination = region_of(destination).kind;
  // A copy into pageable memory blocks, whatever its name says.
  if (submit(stream, &command) && command.work.destination == kPageable) {
    wait_until(idle_at(stream));
  }
}

void set(CUdeviceptr destination, uint8_t value, size_t bytes, CUstream stream) {
  if (!bytes) return;
  Command command{{Work::Kind::memset}, host_pointer(destination)};
  command.work.bytes = bytes;
  command.work.value = value;
  command.work.destination = kOnDevice;
  submit(stream, &command);
}

}  // namespace
}  // namespace simgpu

using namespace simgpu;

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t bytes) {
  DRIVER_CALL(cuMemAlloc_v2, address, bytes);
  void *pointer = nullptr;
  const CUresult result = allocate(&pointer, bytes, kOnDevice);
  *address = reinterpret_cast<CUdeviceptr>(pointer);
  return finish(call, result);
}

CUresult cuMemFree_v2(CUdeviceptr address) {
  DRIVER_CALL(cuMemFree_v2, address);
  wait_until(device_idle_at(current_device()));
  return finish(call, release(host_pointer(address)));
}

CUresult cuMemHostAlloc(void **pointer, size_t bytes, unsigned flags) {
  DRIVER_CALL(cuMemHostAlloc, pointer, bytes, flags);
  return finish(call, allocate(pointer, bytes, kPinned));
}

CUresult cuMemFreeHost(void *pointer) {
  DRIVER_CALL(cuMemFreeHost, pointer);
  return finish(call, release(pointer));
}

CUresult cuMemHostRegister_v2(void *pointer, size_t bytes, unsigned flags) {
  DRIVER_CALL(cuMemHostRegister_v2, pointer, bytes, flags);
  const std::lock_guard lock(regions_mutex);
  regions[static_cast<char *>(pointer)] = {bytes, kPinned, current_device()};
  return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *pointer) {
  DRIVER_CALL(cuMemHostUnregister, pointer);
  const std::lock_guard lock(regions_mutex);
  const bool known = regions.erase(static_cast<char *>(pointer));
  return finish(call, known ? CUDA_SUCCESS : CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
}

CUresult cuMemGetInfo_v2(size_t *free, size_t *total) {
  DRIVER_CALL(cuMemGetInfo_v2, free, total);
  const std::lock_guard lock(regions_mutex);
  *total = hardware::kMemoryBytes;
  *free = *total - allocated_on_devices;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr address) {
  DRIVER_CALL(cuPointerGetAttribute, value, which, address);
  const Region region = region_of(host_pointer(address));
  if (region.kind == kPageable) return finish(call, CUDA_ERROR_INVALID_VALUE);
  switch (which) {
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
      *static_cast<CUdeviceptr *>(value) = address;
      return CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      *static_cast<int *>(value) = region.device;
      return CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      *static_cast<CUmemorytype *>(value) =
          region.kind == kOnDevice ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
      return CUDA_SUCCESS;
    default: return finish(call, CUDA_ERROR_NOT_SUPPORTED);
  }
}

// Defines the transfers once plainly and once as `_ptsz` twins.
#define TRANSFERS(twin, stream_of)                                                               \
  extern "C" CUresult cuMemcpyAsync##twin(CUdeviceptr to, CUdeviceptr from, size_t bytes,        \
                                          CUstream stream) {                                     \
    DRIVER_CALL(cuMemcpyAsync##twin, to, from, bytes, stream);                                   \
    copy(host_pointer(to), host_pointer(from), bytes, stream_of(stream));                        \
    return CUDA_SUCCESS;                                                                         \
  }                                                                                              \
  extern "C" CUresult cuMemcpyHtoDAsync_v2##twin(CUdeviceptr to, const void *from, size_t bytes, \
                                                 CUstream stream) {                              \
    DRIVER_CALL(cuMemcpyHtoDAsync_v2##twin, to, from, bytes, stream);                            \
    copy(host_pointer(to), from, bytes, stream_of(stream));                                      \
    return CUDA_SUCCESS;                                                                         \
  }                                                                                              \
  extern "C" CUresult cuMemcpyDtoHAsync_v2##twin(void *to, CUdeviceptr from, size_t bytes,       \
                                                 CUstream stream) {                              \
    DRIVER_CALL(cuMemcpyDtoHAsync_v2##twin, to, from, bytes, stream);                            \
    copy(to, host_pointer(from), bytes, stream_of(stream));                                      \
    return CUDA_SUCCESS;                                                                         \
  }                                                                                              \
  extern "C" CUresult cuMemcpyDtoDAsync_v2##twin(CUdeviceptr to, CUdeviceptr from, size_t bytes, \
                                                 CUstream stream) {                              \
    DRIVER_CALL(cuMemcpyDtoDAsync_v2##twin, to, from, bytes, stream);                            \
    copy(host_pointer(to), host_pointer(from), bytes, stream_of(stream));                        \
    return CUDA_SUCCESS;                                                                         \
  }                                                                                              \
  extern "C" CUresult cuMemsetD8Async##twin(CUdeviceptr to, unsigned char value, size_t bytes,   \
                                            CUstream stream) {                                   \
    DRIVER_CALL(cuMemsetD8Async##twin, to, value, bytes, stream);                                \
    set(to, value, bytes, stream_of(stream));                                                    \
    return CUDA_SUCCESS;                                                                         \
  }

TRANSFERS(, )
TRANSFERS(_ptsz, per_thread)

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t bytes) {
  DRIVER_CALL(cuMemcpy, to, from, bytes);
  copy(host_pointer(to), host_pointer(from), bytes, nullptr);
  wait_until(idle_at(nullptr));
  return CUDA_SUCCESS;
}

CUresult cuMemsetD8_v2(CUdeviceptr to, unsigned char value, size_t bytes) {
  DRIVER_CALL(cuMemsetD8_v2, to, value, bytes);
  set(to, value, bytes, nullptr);
  return CUDA_SUCCESS;
}
