// What the driver tells CUPTI about the device.
#pragma once
#include <cupti.h>

#include <array>

namespace simgpu {

// One kernel, copy or memset. In a graph, its address is the node's handle.
struct Work {
  enum class Kind { kernel, copy, memset } kind;

  const char *name = nullptr;
  std::array<unsigned, 3> grid{}, block{};
  unsigned shared_bytes = 0;

  uint64_t bytes = 0;
  CUpti_ActivityMemoryKind source{}, destination{};
  uint8_t value = 0;

  uint32_t graph_id = 0;
  uint64_t graph_node_id = 0;

  // Filled in when the work is placed on the timeline.
  int device = 0;
  uint32_t stream_id = 0;
  uint64_t start = 0, end = 0;
};

// One finished wait, of the host or of a stream.
struct Wait {
  CUpti_ActivitySynchronizationType type;
  int device;
  uint32_t stream_id, event_id;
  uint64_t start, end;
};

constexpr uint32_t kNoId = UINT32_MAX;

}  // namespace simgpu
