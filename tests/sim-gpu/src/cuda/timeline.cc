#include "cuda/timeline.h"

#include <algorithm>
#include <cstring>

#include "common/settings.h"
#include "common/time.h"

namespace simgpu {
namespace {

constexpr uint64_t kLaunchLatencyNs = 3000;
constexpr uint64_t kTransferSetupNs = 1000;
constexpr uint64_t kBusBytesPerNs = 25;
constexpr uint64_t kDeviceBytesPerNs = 800;
constexpr uint32_t kFirstStreamId = 7;  // The default stream's id in real traces.

uint64_t device_idle[kMaxDevices];

uint64_t duration(const Work &work) {
  if (work.kind == Work::Kind::kernel) return settings().kernel_ns;
  const bool on_device = work.kind == Work::Kind::memset || work.source == work.destination;
  return kTransferSetupNs + work.bytes / (on_device ? kDeviceBytesPerNs : kBusBytesPerNs);
}

// Memory changes at once, in submission order, however late the timeline places the work.
void execute(const Command &command) {
  Counters &count = simgpu_shared.count;
  switch (command.work.kind) {
    case Work::Kind::kernel: count.kernels++; break;
    case Work::Kind::copy:
      memmove(command.destination, command.source, command.work.bytes);
      count.copies++;
      break;
    case Work::Kind::memset:
      memset(command.destination, command.work.value, command.work.bytes);
      count.memsets++;
      break;
  }
}

// Reserves `length` ns on the stream and returns when they begin.
uint64_t reserve(CUstream_st &stream, uint64_t length, std::unique_lock<std::mutex> &lock) {
  stream.queue.resize(CUstream_st::kQueueDepth);
  uint64_t &oldest = stream.queue[stream.submissions++ % CUstream_st::kQueueDepth];
  uint64_t time = now();
  if (const uint64_t room_at = oldest; room_at > time) {
    lock.unlock();
    wait_until(room_at);
    lock.lock();
    time = now();
  }
  const uint64_t start = std::max(time + kLaunchLatencyNs, stream.idle_at);
  oldest = stream.idle_at = start + length;
  device_idle[stream.device] = std::max(device_idle[stream.device], stream.idle_at);
  if (stream.idle_at > simgpu_shared.busy_until) simgpu_shared.busy_until = stream.idle_at;
  return start;
}

CUstream new_stream(int device, uint32_t id) {
  auto *stream = new CUstream_st;
  stream->device = device;
  stream->id = id;
  return stream;
}

}  // namespace

std::mutex timeline_mutex;

CUstream create_stream(int priority) {
  static std::atomic<uint32_t> next_id{kFirstStreamId + kMaxDevices};
  CUstream stream = new_stream(current_device(), next_id++);
  stream->priority = priority;
  return stream;
}

CUstream_st &resolve(CUstream stream) {
  if (stream == CU_STREAM_PER_THREAD) {
    thread_local CUstream own[kMaxDevices];
    CUstream &slot = own[current_device()];
    if (!slot) slot = create_stream(0);
    return *slot;
  }
  if (stream && stream != CU_STREAM_LEGACY) return *stream;
  static const auto defaults = [] {
    std::array<CUstream, kMaxDevices> streams;
    for (int i = 0; i < kMaxDevices; i++) streams[i] = new_stream(i, kFirstStreamId + i);
    return streams;
  }();
  return *defaults[current_device()];
}

bool submit(CUstream handle, const Command *commands, size_t count) {
  CUstream_st &stream = resolve(handle);
  uint64_t length = 0;
  for (size_t i = 0; i < count; i++) length += duration(commands[i].work);

  std::unique_lock lock(timeline_mutex);
  if (stream.capturing()) {
    auto &nodes = stream.capture->graph->nodes;
    std::vector<Work> made;
    for (size_t i = 0; i < count; i++) {
      const uint64_t id = node_id(stream.capture->graph->id, nodes.size());
      nodes.emplace_back(commands[i]).work.graph_node_id = id;
      made.push_back(nodes.back().work);
    }
    lock.unlock();
    if (Observer *observer = simgpu_shared.observer) {
      for (const Work &node : made) observer->node_made(node, nullptr);
    }
    return false;
  }
  uint64_t time = reserve(stream, length, lock);
  lock.unlock();

  Observer *observer = simgpu_shared.observer;
  for (size_t i = 0; i < count; i++) {
    execute(commands[i]);
    if (!observer) continue;
    Work work = commands[i].work;
    work.device = stream.device;
    work.stream_id = stream.id;
    work.start = time;
    work.end = time += duration(work);
    observer->submitted(work);
  }
  return true;
}

uint64_t idle_at(CUstream handle) {
  const CUstream_st &stream = resolve(handle);
  const std::lock_guard lock(timeline_mutex);
  return stream.idle_at;
}

uint64_t device_idle_at(int device) {
  const std::lock_guard lock(timeline_mutex);
  return device_idle[device];
}

void wait_and_report(uint64_t deadline, CUpti_ActivitySynchronizationType type, int device,
                     uint32_t stream_id, uint32_t event_id) {
  const uint64_t start = now();
  wait_until(deadline);
  if (Observer *observer = simgpu_shared.observer) {
    observer->waited({type, device, stream_id, event_id, start, now()});
  }
}

}  // namespace simgpu
