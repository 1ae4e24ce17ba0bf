#include "cupti/session.h"

#include <unistd.h>

#include <mutex>

#include "common/driver_link.h"
#include "common/time.h"
#include "cupti/activity.h"
#include "cupti/buffers.h"
#include "cupti/clock.h"
#include "cupti/subscriber.h"

namespace simgpu::session {
namespace {

// How long cuptiFinalize, outside a callback, watches for work from other threads.
constexpr uint64_t kTeardownNs = 50'000'000;

std::mutex lifecycle_mutex;
std::atomic<pid_t> attached_pid{0};
// Changes at every cuptiFinalize, so that calls in flight at that moment report nothing more.
std::atomic<uint32_t> generation{0};
std::atomic<uint32_t> last_correlation_id{0};
thread_local ApiCall *innermost_call = nullptr;

bool is_live(const ApiCall *call) {
  return call && call->session == generation.load(std::memory_order_relaxed);
}

bool is_launch(const ApiCall &call) {
  return call.domain == CUPTI_CB_DOMAIN_DRIVER_API &&
         (call.kernel_name || call.id == CUPTI_DRIVER_TRACE_CBID_cuGraphLaunch ||
          call.id == CUPTI_DRIVER_TRACE_CBID_cuGraphLaunch_ptsz);
}

class Tracer final : public Observer {
  void driver_initialized() override { activity::report_devices(); }

  void api_enter(ApiCall &call) override {
    call.session = generation.load(std::memory_order_relaxed);
    call.outer = innermost_call;
    call.correlation_id = call.outer ? call.outer->correlation_id : ++last_correlation_id;
    subscriber::api_enter(call);
    // Only now, so that calls made by the callback are not taken for parts of this one.
    innermost_call = &call;
    activity::api_enter(call);
    if (const uint64_t cost = settings().cupti_launch_ns; cost && is_launch(call)) {
      spin_until(now() + cost);
    }
  }

  void api_exit(ApiCall &call) override {
    innermost_call = call.outer;
    if (!is_live(&call)) return;
    activity::api_exit(call);
    subscriber::api_exit(call);
  }

  void submitted(const Work &work) override {
    if (is_live(innermost_call)) activity::submitted(work, *innermost_call);
  }

  void waited(const Wait &wait) override {
    if (is_live(innermost_call)) activity::waited(wait, *innermost_call);
  }

  void node_made(const Work &node, const Work *original) override {
    subscriber::node_made(node, original);
  }
} tracer;

void require_safe_point() {
  const auto site = subscriber::current_site();
  if (site == CUPTI_API_EXIT) return;
  if (site == CUPTI_API_ENTER) fatal("cuptiFinalize in an API entry callback crashes CUPTI");
  const uint64_t busy_until = shared().busy_until, started = now();
  if (busy_until <= started) wait_until(started + kTeardownNs);
  if (busy_until > started || shared().busy_until != busy_until) {
    fatal("cuptiFinalize outside an API exit callback crashes CUPTI while the device has work");
  }
}

}  // namespace

void start() {
  forbid_after_fork("using CUPTI");
  if (attached_pid) return;
  const std::lock_guard lock(lifecycle_mutex);
  if (attached_pid) return;
  wait_until(now() + settings().cupti_start_ms * 1'000'000);
  attached_pid = getpid();
  shared().observer = &tracer;
  shared().count.cupti_active = 1;
}

void forbid_after_fork(const char *function) {
  if (const pid_t owner = attached_pid; owner && owner != getpid()) {
    fatal(std::string(function) + " in a forked child hangs: CUPTI's threads were not copied");
  }
}

}  // namespace simgpu::session

CUptiResult cuptiFinalize() {
  using namespace simgpu;
  session::forbid_after_fork(__func__);
  buffers::forbid_in_callback(__func__);
  const std::lock_guard lock(session::lifecycle_mutex);
  if (!session::attached_pid) return CUPTI_SUCCESS;
  session::require_safe_point();
  shared().observer = nullptr;
  session::generation++;
  session::last_correlation_id = 0;
  subscriber::reset();
  activity::reset();
  buffers::reset();
  client_clock::use(nullptr);
  session::attached_pid = 0;
  shared().count.cupti_active = 0;
  shared().count.finalizes++;
  return CUPTI_SUCCESS;
}
