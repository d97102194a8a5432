// Streams, events and graphs.

#include "tests/cuda_host/streams.h"

#include <algorithm>
#include <chrono>
#include <deque>
#include <optional>
#include <utility>

#include "tests/cuda_host/machine.h"

struct CUgraphNode_st {
  size_t index;
};

struct CUgraph_st {
  struct Node {
    weft::cuda_host::Step step;
    int lane = 0;
    std::set<size_t> after;
  };
  std::vector<Node> nodes;
  std::vector<std::shared_ptr<unsigned>> conditions;
};

struct CUgraphExec_st : CUgraph_st {};

struct weft::cuda_host::Capture {
  CUgraph_st graph;
  std::map<cudaStream_t, std::set<size_t>> frontiers;  ///< Of the streams that have joined, as nodes.
  std::set<size_t> last_ordered;                       ///< The last node that `submit_in_order` added.
  cudaError_t status = cudaSuccess;
  std::deque<CUgraphNode_st> handles;  ///< Of the nodes that callers have been told of.
  std::vector<cudaGraphNode_t> told;   ///< What cudaStreamGetCaptureInfo last returned.
  cudaGraph_t target = nullptr;        ///< For a case of a switch, where the nodes go in the end.
  std::weak_ptr<Capture> outer;        ///< And the capture that this one interrupts.

  cudaError_t spoil(cudaError_t cause) {
    status = cudaErrorStreamCaptureInvalidated;
    return cause;
  }

  /// Whether every node leads to one of `last`.
  bool ends_in(std::set<size_t> last) const {
    for (size_t node = graph.nodes.size(); node-- > 0;) {
      if (!last.contains(node)) return false;
      last.insert(graph.nodes[node].after.begin(), graph.nodes[node].after.end());
    }
    return true;
  }
};

struct CUevent_st {
  int gpu = 0;
  weft::cuda_host::Frontier frontier;
  std::weak_ptr<weft::cuda_host::Capture> capture;
  std::optional<std::set<size_t>> nodes;  ///< If it was last recorded in a capture.
  /// Null if it was made without timing. Empty until a stream reaches it.
  std::shared_ptr<std::optional<std::chrono::steady_clock::time_point>> time;
};

namespace weft::cuda_host {
namespace {

thread_local std::weak_ptr<Capture> capture_of_thread;

}  // namespace

bool spoils_capture() {
  const auto capture = capture_of_thread.lock();
  if (capture) capture->spoil(cudaErrorStreamCaptureUnsupported);
  return capture != nullptr;
}

cudaError_t submit(cudaStream_t stream, Step step) {
  if (!machine().streams.contains(stream)) return cudaErrorInvalidResourceHandle;
  if (const auto& capture = stream->capture) {
    std::set<size_t>& frontier = capture->frontiers[stream];
    capture->graph.nodes.push_back({std::move(step), stream->lane, frontier});
    frontier = {capture->graph.nodes.size() - 1};
    return capture->status;
  }
  stream->frontier = {machine().add(std::move(step), stream->lane, stream->frontier)};
  return cudaSuccess;
}

cudaError_t submit_in_order(cudaStream_t stream, Step step) {
  if (!machine().streams.contains(stream)) return cudaErrorInvalidResourceHandle;
  const auto chain = [&](auto& frontier, auto& last) {
    frontier.insert(last.begin(), last.end());
    const cudaError_t status = submit(stream, std::move(step));
    last = frontier;
    return status;
  };
  return stream->capture ? chain(stream->capture->frontiers[stream], stream->capture->last_ordered)
                         : chain(stream->frontier, machine().gpus[stream->gpu].last_ordered);
}

cudaError_t enqueue(cudaStream_t stream, std::function<void()> work) {
  const auto lock = lock_machine();
  if (stream == nullptr || stream->gpu != current_gpu()) return cudaErrorInvalidResourceHandle;
  return submit(stream, at_once(std::move(work)));
}

}  // namespace weft::cuda_host

using namespace weft::cuda_host;

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* pStream, unsigned /*flags*/, int /*priority*/) {
  const auto lock = lock_machine();
  static int lanes = 0;
  machine().streams.insert(*pStream = new CUstream_st{current_gpu(), ++lanes});
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const auto lock = lock_machine();
  machine().streams.erase(stream);
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const auto lock = lock_machine();
  if (spoils_capture()) return cudaErrorStreamCaptureUnsupported;
  machine().wait_until([frontier = stream->frontier] { return reached(frontier); });
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  const auto lock = lock_machine();
  if (spoils_capture()) return cudaErrorStreamCaptureUnsupported;
  Frontier all;
  for (cudaStream_t stream : machine().streams) {
    if (stream->gpu == current_gpu()) all.insert(stream->frontier.begin(), stream->frontier.end());
  }
  machine().wait_until([&] { return reached(all); });
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  *event = new CUevent_st{current_gpu()};
  if (!(flags & cudaEventDisableTiming)) (*event)->time = std::make_shared<decltype(CUevent_st::time)::element_type>();
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  const auto lock = lock_machine();
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const auto lock = lock_machine();
  if (event->gpu != stream->gpu) return cudaErrorInvalidResourceHandle;
  *event = {event->gpu, stream->frontier, stream->capture, std::nullopt, event->time};
  if (stream->capture) event->nodes = stream->capture->frontiers[stream];
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  const bool external = flags == cudaEventRecordExternal;
  {
    const auto lock = lock_machine();
    if (external && !stream->capture) return cudaErrorIllegalState;
    // In a capture, a plain event only orders nodes.
    if (event->time && (external || !stream->capture)) {
      const cudaError_t status =
          submit(stream, at_once([time = event->time] { *time = std::chrono::steady_clock::now(); }));
      if (external || status != cudaSuccess) return status;
    }
  }
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  const auto lock = lock_machine();
  if (!start->time || !end->time) return cudaErrorInvalidResourceHandle;
  if (!*start->time || !*end->time) return cudaErrorNotReady;
  *ms = std::chrono::duration<float, std::milli>(**end->time - **start->time).count();
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  const auto lock = lock_machine();
  const auto capture = event->capture.lock();
  if (stream->capture && stream->capture != capture) return stream->capture->spoil(cudaErrorStreamCaptureIsolation);
  if (!event->nodes) {
    stream->frontier.insert(event->frontier.begin(), event->frontier.end());
    return cudaSuccess;
  }
  if (!capture) return cudaErrorCapturedEvent;
  stream->capture = capture;
  capture->frontiers[stream].insert(event->nodes->begin(), event->nodes->end());
  return capture->status;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const auto lock = lock_machine();
  if (spoils_capture()) return cudaErrorStreamCaptureUnsupported;
  if (event->nodes) return cudaErrorCapturedEvent;
  const auto done = [&] { return reached(event->frontier); };
  return done() || (!machine().one_in(4) && machine().run_until(done)) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  const auto lock = lock_machine();
  insist(mode == cudaStreamCaptureModeThreadLocal, "a capture that isn't thread-local restricts other ranks' threads.");
  if (stream->capture) return cudaErrorIllegalState;
  capture_of_thread = stream->capture = std::make_shared<Capture>();
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* pGraph) {
  const auto lock = lock_machine();
  const auto capture = stream->capture;
  *pGraph = nullptr;
  if (!capture || capture != capture_of_thread.lock()) return cudaErrorStreamCaptureWrongThread;
  const bool joined = capture->ends_in(capture->frontiers[stream]);
  for (const auto& member : capture->frontiers) member.first->capture = nullptr;
  capture_of_thread = capture->outer;
  if (capture->status != cudaSuccess) return capture->status;
  if (!joined) return cudaErrorStreamCaptureUnjoined;
  *pGraph = capture->target ? capture->target : new CUgraph_st;
  **pGraph = std::move(capture->graph);
  return cudaSuccess;
}

#if CUDART_VERSION >= 13000

cudaError_t cudaStreamBeginCaptureToGraph(cudaStream_t stream, cudaGraph_t graph,
                                          const cudaGraphNode_t* /*dependencies*/,
                                          const cudaGraphEdgeData* /*dependencyData*/, size_t numDependencies,
                                          cudaStreamCaptureMode mode) {
  insist(numDependencies == 0 && graph->nodes.empty(), "the double captures only into an empty graph.");
  const std::weak_ptr<Capture> outer = capture_of_thread;
  if (const cudaError_t status = cudaStreamBeginCapture(stream, mode)) return status;
  const auto lock = lock_machine();
  stream->capture->target = graph;
  stream->capture->outer = outer;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* captureStatus_out,
                                     unsigned long long* /*id_out*/, cudaGraph_t* graph_out,
                                     const cudaGraphNode_t** dependencies_out, const cudaGraphEdgeData** edgeData_out,
                                     size_t* numDependencies_out) {
  const auto lock = lock_machine();
  *captureStatus_out = stream->capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  if (!stream->capture) return cudaSuccess;
  Capture& capture = *stream->capture;
  capture.told.clear();
  for (const size_t node : capture.frontiers[stream])
    capture.told.push_back(&(capture.handles.emplace_back() = {node}));
  *graph_out = &capture.graph;
  *dependencies_out = capture.told.data();
  *edgeData_out = nullptr;
  *numDependencies_out = capture.told.size();
  return cudaSuccess;
}

cudaError_t cudaStreamUpdateCaptureDependencies(cudaStream_t stream, cudaGraphNode_t* dependencies,
                                                const cudaGraphEdgeData* /*dependencyData*/, size_t numDependencies,
                                                unsigned flags) {
  const auto lock = lock_machine();
  if (!stream->capture) return cudaErrorIllegalState;
  std::set<size_t>& frontier = stream->capture->frontiers[stream];
  if (flags == cudaStreamSetCaptureDependencies) frontier.clear();
  for (size_t i = 0; i < numDependencies; ++i) frontier.insert(dependencies[i]->index);
  return cudaSuccess;
}

cudaError_t cudaGraphConditionalHandleCreate(cudaGraphConditionalHandle* pHandle_out, cudaGraph_t graph,
                                             unsigned defaultLaunchValue, unsigned /*flags*/) {
  const auto lock = lock_machine();
  graph->conditions.push_back(std::make_shared<unsigned>(defaultLaunchValue));
  *pHandle_out = reinterpret_cast<uintptr_t>(graph->conditions.back().get());
  return cudaSuccess;
}

/// It adds only switch nodes, and only to the graph that this thread is capturing.
cudaError_t cudaGraphAddNode(cudaGraphNode_t* pGraphNode, cudaGraph_t graph, const cudaGraphNode_t* pDependencies,
                             const cudaGraphEdgeData* /*dependencyData*/, size_t numDependencies,
                             cudaGraphNodeParams* nodeParams) {
  const auto lock = lock_machine();
  const auto capture = capture_of_thread.lock();
  cudaConditionalNodeParams& conditional = nodeParams->conditional;
  const auto condition = std::ranges::find(graph->conditions, conditional.handle,
                                           [](const auto& value) { return reinterpret_cast<uintptr_t>(value.get()); });
  if (!capture || graph != &capture->graph || nodeParams->type != cudaGraphNodeTypeConditional ||
      conditional.type != cudaGraphCondTypeSwitch || conditional.size == 0 || condition == graph->conditions.end()) {
    return cudaErrorInvalidValue;
  }
  struct Cases {
    std::vector<CUgraph_st> graphs;
    std::vector<cudaGraph_t> handles;
  };
  const auto cases = std::make_shared<Cases>(Cases{std::vector<CUgraph_st>(conditional.size)});
  for (CUgraph_st& body : cases->graphs) cases->handles.push_back(&body);
  conditional.phGraph_out = cases->handles.data();

  CUgraph_st::Node node{at_once([cases, value = *condition] {
    if (*value >= cases->graphs.size()) return;
    for (const CUgraph_st::Node& inner : cases->graphs[*value].nodes) insist(inner.step(), "a case must not wait.");
  })};
  for (size_t i = 0; i < numDependencies; ++i) node.after.insert(pDependencies[i]->index);
  *pGraphNode = &(capture->handles.emplace_back() = {graph->nodes.size()});
  graph->nodes.push_back(std::move(node));
  return cudaSuccess;
}

#endif

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* pGraphExec, cudaGraph_t graph, unsigned long long /*flags*/) {
  const auto lock = lock_machine();
  *pGraphExec = new CUgraphExec_st{*graph};
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graphExec, cudaStream_t stream) {
  const auto lock = lock_machine();
  if (stream->capture) return stream->capture->spoil(cudaErrorStreamCaptureUnsupported);
  std::vector<std::shared_ptr<Task>> tasks;
  for (const auto& [step, lane, after] : graphExec->nodes) {
    Frontier earlier = stream->frontier;
    for (const size_t node : after) earlier.insert(tasks[node]);
    tasks.push_back(machine().add(step, lane, earlier));
  }
  stream->frontier.insert(tasks.begin(), tasks.end());
  const cudaError_t status = submit(stream, at_once([] {}));
  machine().gpus[stream->gpu].last_graph = stream->frontier;
  return status;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  const auto lock = lock_machine();
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graphExec) {
  const auto lock = lock_machine();
  delete graphExec;
  return cudaSuccess;
}
