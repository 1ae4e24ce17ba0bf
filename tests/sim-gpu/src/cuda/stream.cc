// Streams, events and the calls that wait for them.
#include <algorithm>

#include "common/time.h"
#include "cuda/timeline.h"

struct CUevent_st {
  uint32_t id;
  int device;
  uint64_t reached_at = 0;
  // Set when recorded in a capture: a stream that waits for the event joins that capture.
  std::shared_ptr<simgpu::Capture> capture;
};

namespace simgpu {
namespace {

// Asking for a capturing stream's progress is an error that also spoils the capture.
CUresult stream_idle_at(CUstream_st &stream, uint64_t &time) {
  const std::lock_guard lock(timeline_mutex);
  time = stream.idle_at;
  if (!stream.capturing()) return CUDA_SUCCESS;
  stream.capture->invalidated = true;
  return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

CUresult synchronize_stream(CUstream handle) {
  CUstream_st &stream = resolve(handle);
  uint64_t idle_at;
  if (const CUresult error = stream_idle_at(stream, idle_at)) return error;
  wait_and_report(idle_at, CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_STREAM_SYNCHRONIZE, stream.device,
                  stream.id, kNoId);
  return CUDA_SUCCESS;
}

void record_event(CUevent event, CUstream handle) {
  CUstream_st &stream = resolve(handle);
  const std::lock_guard lock(timeline_mutex);
  event->capture = stream.capturing() ? stream.capture : nullptr;
  event->reached_at = std::max(now(), stream.idle_at);
}

uint64_t event_reached_at(CUevent event) {
  const std::lock_guard lock(timeline_mutex);
  return event->reached_at;
}

}  // namespace
}  // namespace simgpu

using namespace simgpu;

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  DRIVER_CALL(cuStreamCreate, stream, flags);
  *stream = create_stream(0);
  return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority) {
  DRIVER_CALL(cuStreamCreateWithPriority, stream, flags, priority);
  *stream = create_stream(priority);
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy_v2(CUstream stream) {
  DRIVER_CALL(cuStreamDestroy_v2, stream);
  delete stream;
  return CUDA_SUCCESS;
}

CUresult cuStreamGetPriority(CUstream stream, int *priority) {
  DRIVER_CALL(cuStreamGetPriority, stream, priority);
  *priority = resolve(stream).priority;
  return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream) {
  DRIVER_CALL(cuStreamQuery, stream);
  uint64_t idle_at;
  if (const CUresult error = stream_idle_at(resolve(stream), idle_at)) return finish(call, error);
  return finish(call, now() >= idle_at ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY);
}

CUresult cuStreamSynchronize(CUstream stream) {
  DRIVER_CALL(cuStreamSynchronize, stream);
  return finish(call, synchronize_stream(stream));
}

extern "C" CUresult cuStreamSynchronize_ptsz(CUstream stream) {
  DRIVER_CALL(cuStreamSynchronize_ptsz, stream);
  return finish(call, synchronize_stream(per_thread(stream)));
}

CUresult cuCtxSynchronize() {
  if (!driver_usable()) return CUDA_ERROR_NOT_INITIALIZED;
  ApiCall call(simgpu_shared, CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_DRIVER_TRACE_CBID_cuCtxSynchronize,
               __func__, nullptr);
  const int device = current_device();
  wait_and_report(device_idle_at(device), CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_CONTEXT_SYNCHRONIZE,
                  device, kNoId, kNoId);
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned flags) {
  DRIVER_CALL(cuStreamWaitEvent, handle, event, flags);
  CUstream_st &stream = resolve(handle);
  {
    const std::lock_guard lock(timeline_mutex);
    if (event->capture && event->capture->active) stream.capture = event->capture;
    if (stream.capturing()) return CUDA_SUCCESS;
    stream.idle_at = std::max(stream.idle_at, event->reached_at);
  }
  wait_and_report(0, CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_STREAM_WAIT_EVENT, stream.device,
                  stream.id, event->id);
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
  DRIVER_CALL(cuEventCreate, event, flags);
  static std::atomic<uint32_t> next_id{1};
  *event = new CUevent_st{next_id++, current_device()};
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy_v2(CUevent event) {
  DRIVER_CALL(cuEventDestroy_v2, event);
  delete event;
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  DRIVER_CALL(cuEventRecord, event, stream);
  record_event(event, stream);
  return CUDA_SUCCESS;
}

CUresult cuEventRecordWithFlags(CUevent event, CUstream stream, unsigned flags) {
  DRIVER_CALL(cuEventRecordWithFlags, event, stream, flags);
  record_event(event, stream);
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
  DRIVER_CALL(cuEventQuery, event);
  return finish(call, now() >= event_reached_at(event) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY);
}

CUresult cuEventSynchronize(CUevent event) {
  DRIVER_CALL(cuEventSynchronize, event);
  wait_and_report(event_reached_at(event), CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_EVENT_SYNCHRONIZE,
                  event->device, kNoId, event->id);
  return CUDA_SUCCESS;
}

CUresult cuEventElapsedTime_v2(float *milliseconds, CUevent first, CUevent last) {
  DRIVER_CALL(cuEventElapsedTime_v2, milliseconds, first, last);
  const uint64_t start = event_reached_at(first), end = event_reached_at(last);
  if (!start || !end) return finish(call, CUDA_ERROR_INVALID_HANDLE);
  if (std::max(start, end) > now()) return finish(call, CUDA_ERROR_NOT_READY);
  *milliseconds = int64_t(end - start) / 1e6;
  return CUDA_SUCCESS;
}
