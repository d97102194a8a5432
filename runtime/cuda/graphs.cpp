#include "weft/runtime/cuda/graphs.h"

#include <utility>

#include "weft/runtime/cuda/cuda_device.h"
#include "weft/runtime/scope_exit.h"

namespace weft::detail {

std::function<void()> Graphs::make_replay(std::function<void()> queue_work) {
  auto graph = std::make_shared<Graph>();
  std::erase_if(graphs_, [](const auto& old) { return old.expired(); });
  graphs_.push_back(graph);
  return [this, graph, queue_work = std::move(queue_work), warm = false]() mutable {
    if (!enabled_ || !std::exchange(warm, true)) return queue_work();
    if (!*graph || single_use_ > 0) *graph = capture(queue_work);
    launch(*graph);
  };
}

void Graphs::discard() {
  for (const auto& weak : graphs_) {
    if (const auto graph = weak.lock()) graph->reset();
  }
}

Graphs::Graph Graphs::capture(const std::function<void()>& queue_work) {
  // Thread-local, since other ranks' threads go on allocating and waiting meanwhile.
  check_cuda(cudaStreamBeginCapture(device_.stream(), cudaStreamCaptureModeThreadLocal), "beginning a graph");
  capturing_ = true;
  Owned<cudaGraph_t, cudaGraphDestroy> captured;
  cudaError_t status = cudaSuccess;
  {
    const ScopeExit end([&] {
      cudaGraph_t graph = nullptr;
      status = cudaStreamEndCapture(device_.stream(), &graph);
      captured.reset(graph);
      capturing_ = false;
    });
    queue_work();
  }
  check_cuda(status, "capturing a graph");
  cudaGraphExec_t graph = nullptr;
  check_cuda(cudaGraphInstantiate(&graph, captured.get(), cudaGraphInstantiateFlagUseNodePriority),
             "instantiating a graph");
  return Graph(graph);
}

void Graphs::launch(const Graph& graph) {
  // The host stays only a few launches ahead. Further on it would block inside the driver, where no deadline holds.
  Event& finished = finished_[launches_++ % finished_.size()];
  device_.wait_for(finished);
  // NCCL doesn't order a graph's collectives after those that were issued outside it.
  device_.join_communication();
  check_cuda(cudaGraphLaunch(graph.get(), device_.stream()), "launching a graph");
  finished.record(device_.stream());
}

}  // namespace weft::detail
