// The one subscriber, and its callbacks at the entry and exit of API calls and for graphs' nodes.
#pragma once
#include <optional>

#include "common/api_call.h"

namespace simgpu::subscriber {

void api_enter(ApiCall &call);
void api_exit(ApiCall &call);
void node_made(const Work &node, const Work *original);

// The kind of callback that the calling thread is in, if any.
std::optional<CUpti_ApiCallbackSite> current_site();

// Ends the subscription.
void reset();

}  // namespace simgpu::subscriber
