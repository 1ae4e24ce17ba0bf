// CUPTI's attachment to the driver, from the first call that needs it until cuptiFinalize.
#pragma once

namespace simgpu::session {

// Attaches, unless attached already. This is where SIMGPU_CUPTI_START_MS passes.
void start();

// Aborts in a child that was forked while CUPTI was attached: its worker thread is gone.
void forbid_after_fork(const char *function);

}  // namespace simgpu::session
