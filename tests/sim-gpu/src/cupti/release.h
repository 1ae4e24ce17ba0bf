// Which CUPTI release is being imitated (SIMGPU_CUPTI_VERSION).
#pragma once
#include "common/settings.h"

namespace simgpu {

// API versions, from cupti_version.h.
enum class Release : uint32_t {
  cuda_12_0 = 19,
  cuda_12_2 = 20,
  cuda_12_3 = 21,
  cuda_12_5 = 23,
  cuda_12_8 = 26,
  cuda_12_9 = 27,
  cuda_13_0 = 130000,
  cuda_13_1 = 130100,
  cuda_13_2 = 130200,
};

inline bool at_least(Release release) { return settings().cupti_version >= uint32_t(release); }

}  // namespace simgpu
