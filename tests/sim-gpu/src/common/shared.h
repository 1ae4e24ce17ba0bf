// The private channel between the stand-ins. It lives in libcuda, as NVIDIA's export tables do.
#pragma once
#include <atomic>

#include "common/settings.h"
#include "common/work.h"

struct CUctx_st {};

namespace simgpu {

struct ApiCall;

// Implemented by CUPTI. Every method runs on the application thread that caused it.
class Observer {
 public:
  virtual void driver_initialized() = 0;
  virtual void api_enter(ApiCall &) = 0;
  virtual void api_exit(ApiCall &) = 0;
  virtual void submitted(const Work &) = 0;
  virtual void waited(const Wait &) = 0;
  // A graph has a new node, which may be a copy of another.
  virtual void node_made(const Work &node, const Work *original) = 0;

 protected:
  ~Observer() = default;
};

// The names that simgpu_count() accepts.
#define SIMGPU_COUNTERS(X) \
  X(kernels)               \
  X(copies)                \
  X(memsets)               \
  X(graph_launches)        \
  X(dropped)               \
  X(zeroed)                \
  X(unfinished)            \
  X(discarded)             \
  X(buffers_requested)     \
  X(buffers_completed)     \
  X(cupti_active)          \
  X(subscribed)            \
  X(kernel_disables)       \
  X(finalizes)

struct Counters {
#define X(name) std::atomic<uint64_t> name{0};
  SIMGPU_COUNTERS(X)
#undef X
};

struct Shared {
  // The device of the calling thread's context.
  int (*const current_device)();
  CUctx_st contexts[kMaxDevices]{};
  std::atomic<Observer *> observer{nullptr};
  std::atomic<bool> initialized{false};
  // When the last work queued on any device ends.
  alignas(64) std::atomic<uint64_t> busy_until{0};
  Counters count;
};

}  // namespace simgpu
