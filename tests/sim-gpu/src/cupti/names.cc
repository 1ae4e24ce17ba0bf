// The version, and the names of functions and results as NVIDIA's headers list them.
#include <cupti.h>

#include "common/settings.h"

namespace {

const char *runtime_function(uint32_t id) {
  switch (id) {
#define X(name) \
  case CUPTI_RUNTIME_TRACE_CBID_##name: return #name;
#include "runtime_functions.inc"
#undef X
  }
  return nullptr;
}

const char *driver_function(uint32_t id) {
  switch (id) {
#define X(name) \
  case CUPTI_DRIVER_TRACE_CBID_##name: return #name;
#include "driver_functions.inc"
#undef X
  }
  return nullptr;
}

}  // namespace

CUptiResult cuptiGetVersion(uint32_t *version) {
  if (!version) return CUPTI_ERROR_INVALID_PARAMETER;
  *version = simgpu::settings().cupti_version;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain domain, uint32_t id, const char **name) {
  if (!name) return CUPTI_ERROR_INVALID_PARAMETER;
  *name = nullptr;
  if (domain == CUPTI_CB_DOMAIN_RUNTIME_API) *name = runtime_function(id);
  if (domain == CUPTI_CB_DOMAIN_DRIVER_API) *name = driver_function(id);
  return *name ? CUPTI_SUCCESS : CUPTI_ERROR_INVALID_PARAMETER;
}

CUptiResult cuptiGetResultString(CUptiResult result, const char **text) {
  if (!text) return CUPTI_ERROR_INVALID_PARAMETER;
  switch (result) {
#define X(code) \
  case code: *text = #code; return CUPTI_SUCCESS;
#include "cupti_errors.inc"
#undef X
    default: return CUPTI_ERROR_INVALID_PARAMETER;
  }
}

CUptiResult cuptiGetErrorMessage(CUptiResult result, const char **text) {
  return cuptiGetResultString(result, text);
}
