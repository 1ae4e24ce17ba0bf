// Stream capture and graphs.
#include <utility>

#include "cudart/runtime.h"

using namespace simgpu;

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  RUNTIME_CALL(cudaStreamBeginCapture_v10000, stream, mode);
  return finish(call, DRIVER(cuStreamBeginCapture_v2)(stream, CUstreamCaptureMode(mode)));
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  RUNTIME_CALL(cudaStreamEndCapture_v10000, stream, graph);
  return finish(call, DRIVER(cuStreamEndCapture)(stream, graph));
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *status) {
  RUNTIME_CALL(cudaStreamIsCapturing_v10000, stream, status);
  CUstreamCaptureStatus found{};
  const CUresult result = DRIVER(cuStreamIsCapturing)(stream, &found);
  *status = cudaStreamCaptureStatus(found);
  return finish(call, result);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **dependencies,
                                     const cudaGraphEdgeData **edges, size_t *dependency_count) {
  RUNTIME_CALL(cudaStreamGetCaptureInfo_v12030, stream, status, id, graph, dependencies, edges,
               dependency_count);
  CUstreamCaptureStatus found{};
  cuuint64_t capture_id = 0;
  const CUresult result = DRIVER(cuStreamGetCaptureInfo_v3)(
      stream, &found, &capture_id, graph, dependencies, nullptr, dependency_count);
  *status = cudaStreamCaptureStatus(found);
  if (id) *id = capture_id;
  if (edges) *edges = nullptr;
  return finish(call, result);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode) {
  RUNTIME_CALL(cudaThreadExchangeStreamCaptureMode_v10010, mode);
  thread_local cudaStreamCaptureMode current = cudaStreamCaptureModeGlobal;
  std::swap(current, *mode);
  return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
  RUNTIME_CALL(cudaGraphGetNodes_v10000, graph, nodes, count);
  return finish(call, DRIVER(cuGraphGetNodes)(graph, nodes, count));
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *executable, cudaGraph_t graph,
                                 unsigned long long flags) {
  RUNTIME_CALL(cudaGraphInstantiate_v12000, executable, graph, flags);
  return finish(call, DRIVER(cuGraphInstantiateWithFlags)(executable, graph, flags));
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph,
                                          unsigned long long flags) {
  RUNTIME_CALL(cudaGraphInstantiateWithFlags_v11040, executable, graph, flags);
  return finish(call, DRIVER(cuGraphInstantiateWithFlags)(executable, graph, flags));
}

cudaError_t cudaGraphExecUpdate(cudaGraphExec_t executable, cudaGraph_t graph,
                                cudaGraphExecUpdateResultInfo *result) {
  RUNTIME_CALL(cudaGraphExecUpdate_v10020, executable, graph, result);
  auto *info = reinterpret_cast<CUgraphExecUpdateResultInfo *>(result);
  return finish(call, DRIVER(cuGraphExecUpdate_v2)(executable, graph, info));
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  RUNTIME_CALL(cudaGraphLaunch_v10000, graph, stream);
  return finish(call, DRIVER(cuGraphLaunch)(graph, stream));
}

extern "C" cudaError_t cudaGraphLaunch_ptsz(cudaGraphExec_t graph, cudaStream_t stream) {
  RUNTIME_CALL(cudaGraphLaunch_ptsz_v10000, graph, stream);
  return finish(call, DRIVER_LIKE(cuGraphLaunch, cuGraphLaunch_ptsz)(graph, stream));
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  RUNTIME_CALL(cudaGraphDestroy_v10000, graph);
  return finish(call, DRIVER(cuGraphDestroy)(graph));
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
  RUNTIME_CALL(cudaGraphExecDestroy_v10000, graph);
  return finish(call, DRIVER(cuGraphExecDestroy)(graph));
}
