#include "cupti/subscriber.h"

#include <algorithm>
#include <string>

#include "common/driver_link.h"
#include "common/hardware.h"
#include "cupti/api_set.h"
#include "cupti/release.h"
#include "cupti/session.h"

// Never freed: another thread may still be in its callback.
struct CUpti_Subscriber_st {
  CUpti_CallbackFunc callback;
  void *user_data;
  std::string name;
  simgpu::ApiSet enabled;
  std::atomic<bool> resources[CUPTI_CBID_RESOURCE_SIZE]{};
};

namespace simgpu::subscriber {
namespace {

std::atomic<CUpti_SubscriberHandle> current{nullptr};
thread_local std::optional<CUpti_ApiCallbackSite> site_of_thread;

// CUDA calls that the subscriber makes from its callback cause no further callbacks.
void notify(ApiCall &call, CUpti_ApiCallbackSite site) {
  const CUpti_SubscriberHandle subscriber = current.load(std::memory_order_acquire);
  if (!subscriber || !subscriber->enabled.contains(call.domain, call.id) || site_of_thread) {
    return;
  }
  const int device = shared().current_device();
  CUpti_CallbackData data{};
  data.callbackSite = site;
  data.functionName = call.name;
  data.functionParams = call.params;
  data.functionReturnValue = &call.result;
  data.symbolName = call.kernel_name;
  data.context = &shared().contexts[device];
  data.contextUid = hardware::context_id(device);
  data.correlationData = &call.correlation_data;
  data.correlationId = call.correlation_id;
  site_of_thread = site;
  subscriber->callback(subscriber->user_data, call.domain, call.id, &data);
  site_of_thread.reset();
}

bool is_current(CUpti_SubscriberHandle handle) { return handle && handle == current; }

CUptiResult subscribe(CUpti_SubscriberHandle *handle, CUpti_CallbackFunc callback, void *user_data,
                      const CUpti_SubscriberParams &params) {
  if (!handle) return CUPTI_ERROR_INVALID_PARAMETER;
  session::start();
  auto *candidate = new CUpti_Subscriber_st{callback, user_data,
                                            params.subscriberName ? params.subscriberName : ""};
  CUpti_SubscriberHandle rival = nullptr;
  if (!current.compare_exchange_strong(rival, candidate)) {
    delete candidate;
    if (params.oldSubscriberName) {
      snprintf(params.oldSubscriberName, params.oldSubscriberSize, "%s", rival->name.c_str());
    }
    return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
  }
  shared().count.subscribed = 1;
  *handle = candidate;
  return CUPTI_SUCCESS;
}

}  // namespace

void api_enter(ApiCall &call) { notify(call, CUPTI_API_ENTER); }

void api_exit(ApiCall &call) { notify(call, CUPTI_API_EXIT); }

// A copy is reported twice: as made, and then as a copy.
void node_made(const Work &node, const Work *original) {
  const CUpti_SubscriberHandle subscriber = current.load(std::memory_order_acquire);
  CUpti_GraphData graph{};
  CUpti_ResourceData data{};
  data.resourceDescriptor = &graph;
  const auto report = [&](CUpti_CallbackId id) {
    if (!subscriber || !subscriber->resources[id]) return;
    subscriber->callback(subscriber->user_data, CUPTI_CB_DOMAIN_RESOURCE, id, &data);
  };
  graph.node = reinterpret_cast<CUgraphNode>(const_cast<Work *>(&node));
  report(CUPTI_CBID_RESOURCE_GRAPHNODE_CREATED);
  graph.originalNode = reinterpret_cast<CUgraphNode>(const_cast<Work *>(original));
  if (original) report(CUPTI_CBID_RESOURCE_GRAPHNODE_CLONED);
}

std::optional<CUpti_ApiCallbackSite> current_site() { return site_of_thread; }

void reset() {
  current = nullptr;
  shared().count.subscribed = 0;
}

}  // namespace simgpu::subscriber

using namespace simgpu;

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle *handle, CUpti_CallbackFunc callback,
                           void *user_data) {
  return subscriber::subscribe(handle, callback, user_data, {});
}

CUptiResult cuptiSubscribe_v2(CUpti_SubscriberHandle *handle, CUpti_CallbackFunc callback,
                              void *user_data, CUpti_SubscriberParams *params) {
  if (!at_least(Release::cuda_13_0)) return CUPTI_ERROR_NOT_SUPPORTED;
  CUpti_SubscriberParams known{};
  if (params) memcpy(&known, params, std::min(params->structSize, sizeof known));
  return subscriber::subscribe(handle, callback, user_data, known);
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle handle) {
  if (!subscriber::is_current(handle)) return CUPTI_ERROR_INVALID_PARAMETER;
  subscriber::reset();
  return CUPTI_SUCCESS;
}

CUptiResult cuptiGetGraphNodeId(CUgraphNode node, uint64_t *id) {
  if (!node || !id) return CUPTI_ERROR_INVALID_PARAMETER;
  *id = reinterpret_cast<const Work *>(node)->graph_node_id;
  return CUPTI_SUCCESS;
}

// Events other than API calls and new nodes can be enabled and never fire.
CUptiResult cuptiEnableCallback(uint32_t on, CUpti_SubscriberHandle handle,
                                CUpti_CallbackDomain domain, CUpti_CallbackId id) {
  if (!subscriber::is_current(handle)) return CUPTI_ERROR_INVALID_PARAMETER;
  if (domain == CUPTI_CB_DOMAIN_RESOURCE) {
    if (id >= CUPTI_CBID_RESOURCE_SIZE) return CUPTI_ERROR_INVALID_PARAMETER;
    handle->resources[id] = on;
  }
  if (!ApiSet::covers(domain)) return CUPTI_SUCCESS;
  if (!ApiSet::exists(domain, id)) return CUPTI_ERROR_INVALID_PARAMETER;
  handle->enabled.set(domain, id, on);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiEnableDomain(uint32_t on, CUpti_SubscriberHandle handle,
                              CUpti_CallbackDomain domain) {
  if (!subscriber::is_current(handle)) return CUPTI_ERROR_INVALID_PARAMETER;
  if (ApiSet::covers(domain)) handle->enabled.set_all(domain, on);
  if (domain == CUPTI_CB_DOMAIN_RESOURCE) {
    for (auto &slot : handle->resources) slot = on;
  }
  return CUPTI_SUCCESS;
}

CUptiResult cuptiEnableAllDomains(uint32_t on, CUpti_SubscriberHandle handle) {
  cuptiEnableDomain(on, handle, CUPTI_CB_DOMAIN_RESOURCE);
  cuptiEnableDomain(on, handle, CUPTI_CB_DOMAIN_DRIVER_API);
  return cuptiEnableDomain(on, handle, CUPTI_CB_DOMAIN_RUNTIME_API);
}
