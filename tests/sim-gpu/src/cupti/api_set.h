// A set of runtime and driver functions that threads may change while others read it.
#pragma once
#include <cupti.h>

#include <atomic>

namespace simgpu {

class ApiSet {
 public:
  static bool covers(CUpti_CallbackDomain domain) {
    return domain == CUPTI_CB_DOMAIN_RUNTIME_API || domain == CUPTI_CB_DOMAIN_DRIVER_API;
  }

  static bool exists(CUpti_CallbackDomain domain, CUpti_CallbackId id) {
    const CUpti_CallbackId limit = domain == CUPTI_CB_DOMAIN_RUNTIME_API ? kRuntimeIds : kDriverIds;
    return covers(domain) && id > 0 && id < limit;
  }

  bool contains(CUpti_CallbackDomain domain, CUpti_CallbackId id) const {
    return members_[row(domain)][id].load(std::memory_order_relaxed);
  }

  void set(CUpti_CallbackDomain domain, CUpti_CallbackId id, bool member) {
    members_[row(domain)][id] = member;
  }

  void set_all(CUpti_CallbackDomain domain, bool member) {
    for (auto &slot : members_[row(domain)]) slot = member;
  }

  void clear() {
    set_all(CUPTI_CB_DOMAIN_RUNTIME_API, false);
    set_all(CUPTI_CB_DOMAIN_DRIVER_API, false);
  }

 private:
  static constexpr CUpti_CallbackId kRuntimeIds = CUPTI_RUNTIME_TRACE_CBID_SIZE;
  static constexpr CUpti_CallbackId kDriverIds = CUPTI_DRIVER_TRACE_CBID_SIZE;
  static_assert(kRuntimeIds <= kDriverIds);

  static int row(CUpti_CallbackDomain domain) { return domain == CUPTI_CB_DOMAIN_RUNTIME_API; }

  std::atomic<bool> members_[2][kDriverIds]{};
};

}  // namespace simgpu
