// A stand-in for libnvidia-ml, with fixed readings. It is the tracer that loads this, not the job.
//
// It knows a device only by its UUID, as CUDA and NVML may number them differently.
#include <nvml.h>
#include <string.h>

#define SIMULATED_0 "GPU-73696d75-6c61-7465-6400-000000000000"
#define READ(target, value) (device == &simulated ? (target) = (value), NVML_SUCCESS : NVML_ERROR_INVALID_ARGUMENT)

static struct nvmlDevice_st {
  int is_initialized;
} simulated;

nvmlReturn_t nvmlInit_v2(void) { return simulated.is_initialized = 1, NVML_SUCCESS; }

nvmlReturn_t nvmlShutdown(void) { return simulated.is_initialized = 0, NVML_SUCCESS; }

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *device) {
  if (!simulated.is_initialized) return NVML_ERROR_UNINITIALIZED;
  if (strcmp(uuid, SIMULATED_0)) return NVML_ERROR_NOT_FOUND;
  return *device = &simulated, NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory) {
  if (memory->version != nvmlMemory_v2) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
  return READ(*memory, ((nvmlMemory_v2_t){nvmlMemory_v2, 80ull << 30, 0, 74ull << 30, 6ull << 30}));
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t *rates) {
  return READ(*rates, ((nvmlUtilization_t){.gpu = 75, .memory = 20}));
}

nvmlReturn_t nvmlDeviceGetPowerUsage(nvmlDevice_t device, unsigned *milliwatts) {
  return READ(*milliwatts, 312500);
}

nvmlReturn_t nvmlDeviceGetClockInfo(nvmlDevice_t device, nvmlClockType_t type, unsigned *mhz) {
  return READ(*mhz, type == NVML_CLOCK_SM ? 1410 : type == NVML_CLOCK_MEM ? 2619 : 1);
}

nvmlReturn_t nvmlDeviceGetCurrentClocksThrottleReasons(nvmlDevice_t device, unsigned long long *why) {
  return READ(*why, nvmlClocksEventReasonSwPowerCap);
}

// Not every device has every sensor.
nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t device, nvmlTemperatureSensors_t sensor, unsigned *degrees) {
  return NVML_ERROR_NOT_SUPPORTED;
}
