// Stream capture and graph replay. A graph is a list that replays in capture order on one stream.
#include <algorithm>

#include "cuda/timeline.h"

struct CUgraphExec_st {
  std::vector<simgpu::Command> nodes;
};

namespace simgpu {
namespace {

// Graphs and their executables draw on one sequence.
std::atomic<uint32_t> next_graph_id{1};

CUstreamCaptureStatus capture_status(const CUstream_st &stream) {
  if (!stream.capturing()) return CU_STREAM_CAPTURE_STATUS_NONE;
  return stream.capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                     : CU_STREAM_CAPTURE_STATUS_ACTIVE;
}

void replay(CUgraphExec graph, CUstream stream) {
  if (submit(stream, graph->nodes.data(), graph->nodes.size())) {
    simgpu_shared.count.graph_launches++;
  }
}

}  // namespace
}  // namespace simgpu

using namespace simgpu;

CUresult cuStreamBeginCapture_v2(CUstream handle, CUstreamCaptureMode mode) {
  DRIVER_CALL(cuStreamBeginCapture_v2, handle, mode);
  if (!handle || handle == CU_STREAM_LEGACY) {
    return finish(call, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  }
  CUstream_st &stream = resolve(handle);
  const std::lock_guard lock(timeline_mutex);
  if (stream.capturing()) return finish(call, CUDA_ERROR_ILLEGAL_STATE);
  auto *graph = new CUgraph_st{next_graph_id++};
  stream.capture = std::make_shared<Capture>(Capture{graph->id, &stream, graph});
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph *graph) {
  DRIVER_CALL(cuStreamEndCapture, handle, graph);
  CUstream_st &stream = resolve(handle);
  const std::lock_guard lock(timeline_mutex);
  *graph = nullptr;
  if (!stream.capturing()) return finish(call, CUDA_ERROR_ILLEGAL_STATE);
  Capture &capture = *stream.capture;
  if (capture.origin != &stream) return finish(call, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
  capture.active = false;
  if (capture.invalidated) {
    delete capture.graph;
    return finish(call, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  }
  *graph = capture.graph;
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus *status) {
  DRIVER_CALL(cuStreamIsCapturing, handle, status);
  const CUstream_st &stream = resolve(handle);
  const std::lock_guard lock(timeline_mutex);
  *status = capture_status(stream);
  return CUDA_SUCCESS;
}

CUresult cuStreamGetCaptureInfo_v3(CUstream handle, CUstreamCaptureStatus *status, cuuint64_t *id,
                                   CUgraph *graph, const CUgraphNode **dependencies,
                                   const CUgraphEdgeData **edges, size_t *dependency_count) {
  DRIVER_CALL(cuStreamGetCaptureInfo_v3, handle, status, id, graph, dependencies, edges,
              dependency_count);
  const CUstream_st &stream = resolve(handle);
  const std::lock_guard lock(timeline_mutex);
  *status = capture_status(stream);
  if (!stream.capturing()) return CUDA_SUCCESS;
  if (id) *id = stream.capture->id;
  if (graph) *graph = stream.capture->graph;
  if (dependencies) *dependencies = nullptr;
  if (edges) *edges = nullptr;
  if (dependency_count) *dependency_count = 0;
  return CUDA_SUCCESS;
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode *nodes, size_t *count) {
  DRIVER_CALL(cuGraphGetNodes, graph, nodes, count);
  *count = nodes ? std::min(*count, graph->nodes.size()) : graph->nodes.size();
  for (size_t i = 0; nodes && i < *count; i++) {
    nodes[i] = reinterpret_cast<CUgraphNode>(&graph->nodes[i].work);
  }
  return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph,
                                     unsigned long long flags) {
  DRIVER_CALL(cuGraphInstantiateWithFlags, executable, graph, flags);
  *executable = new CUgraphExec_st{graph->nodes};
  const uint32_t id = next_graph_id++;
  Observer *observer = simgpu_shared.observer;
  for (size_t i = 0; i < graph->nodes.size(); i++) {
    Work &node = (*executable)->nodes[i].work;
    node.graph_id = id;
    node.graph_node_id = node_id(id, i);
    if (observer) observer->node_made(node, &graph->nodes[i].work);
  }
  return CUDA_SUCCESS;
}

// The nodes take the other graph's work, and keep their ids.
CUresult cuGraphExecUpdate_v2(CUgraphExec executable, CUgraph graph,
                              CUgraphExecUpdateResultInfo *result) {
  DRIVER_CALL(cuGraphExecUpdate_v2, executable, graph, result);
  *result = {};
  if (executable->nodes.size() != graph->nodes.size()) {
    result->result = CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED;
    return finish(call, CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE);
  }
  for (size_t i = 0; i < graph->nodes.size(); i++) {
    Command node = graph->nodes[i];
    node.work.graph_id = executable->nodes[i].work.graph_id;
    node.work.graph_node_id = executable->nodes[i].work.graph_node_id;
    executable->nodes[i] = node;
  }
  return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
  DRIVER_CALL(cuGraphLaunch, graph, stream);
  replay(graph, stream);
  return CUDA_SUCCESS;
}

extern "C" CUresult cuGraphLaunch_ptsz(CUgraphExec graph, CUstream stream) {
  DRIVER_CALL(cuGraphLaunch_ptsz, graph, stream);
  replay(graph, per_thread(stream));
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
  DRIVER_CALL(cuGraphDestroy, graph);
  delete graph;
  return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec graph) {
  DRIVER_CALL(cuGraphExecDestroy, graph);
  delete graph;
  return CUDA_SUCCESS;
}
