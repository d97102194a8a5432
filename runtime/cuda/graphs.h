#pragma once

#include <array>
#include <functional>
#include <vector>

#include "weft/runtime/cuda/handles.h"

namespace weft::detail {

class CudaDevice;

/// A device's CUDA graphs.
class Graphs {
 public:
  explicit Graphs(CudaDevice& device) : device_(device) {}

  /// The result's first call runs `queue_work` plainly, so that libraries make their plans, workspaces and
  /// connections. The second captures it, and from then on each call launches the graph.
  std::function<void()> make_replay(std::function<void()> queue_work);

  /// Whether what is queued now goes into a graph. The host must then neither allocate nor wait for the GPU.
  bool capturing() const { return capturing_; }

  /// Destroys every graph, once its launches have run. Each is captured again when it is next needed.
  void discard();

  /// From now on replays run plainly: for work that meets other threads on the host.
  void disable() { enabled_ = false; }

  /// Between these calls, which nest, each replay captures a graph of its own, so what it queues may differ.
  void begin_single_use() { ++single_use_; }
  void end_single_use() {
    --single_use_;
    discard();
  }

 private:
  using Graph = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

  Graph capture(const std::function<void()>& queue_work);
  void launch(const Graph& graph);

  CudaDevice& device_;
  std::vector<std::weak_ptr<Graph>> graphs_;
  std::array<Event, 4> finished_;  ///< Of the latest launches.
  size_t launches_ = 0;
  int single_use_ = 0;
  bool capturing_ = false;
  bool enabled_ = true;
};

}  // namespace weft::detail
