// Brackets a runtime or driver call, so that CUPTI sees its entry and its exit.
#pragma once
#include "common/shared.h"

namespace simgpu {

struct ApiCall {
  ApiCall(Shared &shared, CUpti_CallbackDomain domain, CUpti_CallbackId id, const char *name,
          const void *params, const char *kernel_name = nullptr)
      : observer(shared.observer.load(std::memory_order_acquire)),
        domain(domain),
        id(id),
        name(name),
        params(params),
        kernel_name(kernel_name) {
    if (observer) observer->api_enter(*this);
  }
  ~ApiCall() {
    if (observer) observer->api_exit(*this);
  }
  ApiCall(const ApiCall &) = delete;

  Observer *const observer;
  const CUpti_CallbackDomain domain;
  const CUpti_CallbackId id;
  const char *const name;
  const void *const params;
  const char *const kernel_name;
  int result = 0;

  // CUPTI's notes from entry to exit.
  ApiCall *outer = nullptr;
  uint32_t correlation_id = 0;
  uint32_t session = 0;
  uint64_t start = 0;
  uint64_t correlation_data = 0;
};

}  // namespace simgpu
