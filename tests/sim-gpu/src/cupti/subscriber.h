// The one subscriber, and its callbacks at the entry and exit of API calls.
#pragma once
#include <optional>

#include "common/api_call.h"

namespace simgpu::subscriber {

void api_enter(ApiCall &call);
void api_exit(ApiCall &call);

// The kind of callback that the calling thread is in, if any.
std::optional<CUpti_ApiCallbackSite> current_site();

// Ends the subscription.
void reset();

}  // namespace simgpu::subscriber
