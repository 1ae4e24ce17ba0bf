// Which activity is recorded, and the recording of it.
#pragma once
#include "common/api_call.h"

namespace simgpu::activity {

void api_enter(ApiCall &call);
void api_exit(const ApiCall &call);
void submitted(const Work &work, const ApiCall &call);
void waited(const Wait &wait, const ApiCall &call);
void report_devices();

// Disables everything.
void reset();

}  // namespace simgpu::activity
