// Streams and events.
#include "cudart/runtime.h"

using namespace simgpu;

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  RUNTIME_CALL(cudaDeviceGetStreamPriorityRange_v5050, least, greatest);
  if (least) *least = 0;
  if (greatest) *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t *stream) {
  RUNTIME_CALL(cudaStreamCreate_v3020, stream);
  return finish(call, DRIVER(cuStreamCreate)(stream, 0));
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
  RUNTIME_CALL(cudaStreamCreateWithFlags_v5000, stream, flags);
  return finish(call, DRIVER(cuStreamCreate)(stream, flags));
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
  RUNTIME_CALL(cudaStreamCreateWithPriority_v5050, stream, flags, priority);
  return finish(call, DRIVER(cuStreamCreateWithPriority)(stream, flags, priority));
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  RUNTIME_CALL(cudaStreamDestroy_v5050, stream);
  return finish(call, DRIVER(cuStreamDestroy_v2)(stream));
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) {
  RUNTIME_CALL(cudaStreamGetPriority_v5050, stream, priority);
  return finish(call, DRIVER(cuStreamGetPriority)(stream, priority));
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  RUNTIME_CALL(cudaStreamQuery_v3020, stream);
  return finish(call, DRIVER(cuStreamQuery)(stream));
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  RUNTIME_CALL(cudaStreamSynchronize_v3020, stream);
  return finish(call, DRIVER(cuStreamSynchronize)(stream));
}

extern "C" cudaError_t cudaStreamSynchronize_ptsz(cudaStream_t stream) {
  RUNTIME_CALL(cudaStreamSynchronize_ptsz_v7000, stream);
  return finish(call, DRIVER_LIKE(cuStreamSynchronize, cuStreamSynchronize_ptsz)(stream));
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  RUNTIME_CALL(cudaStreamWaitEvent_v3020, stream, event, flags);
  return finish(call, DRIVER(cuStreamWaitEvent)(stream, event, flags));
}

cudaError_t cudaEventCreate(cudaEvent_t *event) {
  RUNTIME_CALL(cudaEventCreate_v3020, event);
  return finish(call, DRIVER(cuEventCreate)(event, 0));
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
  RUNTIME_CALL(cudaEventCreateWithFlags_v3020, event, flags);
  return finish(call, DRIVER(cuEventCreate)(event, flags));
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  RUNTIME_CALL(cudaEventDestroy_v3020, event);
  return finish(call, DRIVER(cuEventDestroy_v2)(event));
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  RUNTIME_CALL(cudaEventRecord_v3020, event, stream);
  return finish(call, DRIVER(cuEventRecord)(event, stream));
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  RUNTIME_CALL(cudaEventRecordWithFlags_v11010, event, stream, flags);
  return finish(call, DRIVER(cuEventRecordWithFlags)(event, stream, flags));
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  RUNTIME_CALL(cudaEventQuery_v3020, event);
  return finish(call, DRIVER(cuEventQuery)(event));
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  RUNTIME_CALL(cudaEventSynchronize_v3020, event);
  return finish(call, DRIVER(cuEventSynchronize)(event));
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t first, cudaEvent_t last) {
  RUNTIME_CALL(cudaEventElapsedTime_v12080, milliseconds, first, last);
  return finish(call, DRIVER(cuEventElapsedTime_v2)(milliseconds, first, last));
}
