// Streams on the device timeline. Work gets its start and end when it is submitted, so nothing
// has to run in the background: waiting for the device is waiting for the clock.
#pragma once
#include <memory>
#include <mutex>
#include <vector>

#include "cuda/driver.h"

namespace simgpu {

// Work, and the host memory that stands for its device memory.
struct Command {
  Work work;
  void *destination = nullptr;
  const void *source = nullptr;
};

// A stream capture in progress, shared by the streams and events that have joined it.
struct Capture {
  unsigned long long id;
  CUstream origin;
  CUgraph graph;
  bool active = true;
  bool invalidated = false;
};

}  // namespace simgpu

struct CUgraph_st {
  uint32_t id;
  std::vector<simgpu::Command> nodes;
};

struct CUstream_st {
  static constexpr size_t kQueueDepth = 1024;

  int device = 0;
  uint32_t id = 0;
  int priority = 0;
  uint64_t idle_at = 0;
  std::shared_ptr<simgpu::Capture> capture;
  // When each of the latest submissions ends. The host blocks while all of them are pending.
  std::vector<uint64_t> queue;
  uint64_t submissions = 0;

  bool capturing() const { return capture && capture->active; }
};

namespace simgpu {

// Guards every stream, event and capture.
extern std::mutex timeline_mutex;

inline uint64_t node_id(uint32_t graph_id, size_t index) { return uint64_t(graph_id) << 32 | index; }

CUstream create_stream(int priority);

// Turns the handles of the default streams into real ones.
CUstream_st &resolve(CUstream stream);

// The meaning of a stream argument in a `_ptsz` entry point.
inline CUstream per_thread(CUstream stream) { return stream ? stream : CU_STREAM_PER_THREAD; }

// Queues commands in order as one submission, or adds them to the stream's capture.
// Returns whether they will run.
bool submit(CUstream stream, const Command *commands, size_t count = 1);

uint64_t idle_at(CUstream stream);
uint64_t device_idle_at(int device);

// Blocks until `deadline` and tells CUPTI of the wait.
void wait_and_report(uint64_t deadline, CUpti_ActivitySynchronizationType type, int device,
                     uint32_t stream_id, uint32_t event_id);

}  // namespace simgpu
