#include "weft/kernels/cuda/launch.cuh"
#include "weft/kernels/cuda/live_rows.h"
#include "weft/runtime/cuda/handles.h"

namespace weft::detail::cuda {
namespace {

constexpr int64_t kMostSwitchCases = 16;
constexpr int64_t kSwitchGrain = 128;  // A whole number of the libraries' tiles.
constexpr bool kHasSwitchNodes = CUDART_VERSION >= 13000;

}  // namespace

RowSwitch::RowSwitch(const GemmOperands<>& args, GemmOptions options)
    : live_(args, options),
      rows_(args.a.rows),
      grain_(round_up(most<int64_t>(ceil_div(rows_, kMostSwitchCases), 1), kSwitchGrain)),
      cases_(kHasSwitchNodes && args.live_rows && rows_ > grain_ ? static_cast<int>(ceil_div(rows_, grain_)) : 0) {}

#if CUDART_VERSION >= 13000

namespace {

/// A value past the last case runs none.
__global__ void choose_case_kernel(cudaGraphConditionalHandle handle, LiveRows live, int64_t rows, int64_t grain) {
  if (threadIdx.x != 0) return;
  const int64_t taken = live.of(rows);
  cudaGraphSetConditional(handle, static_cast<unsigned>(taken > 0 ? (taken - 1) / grain : kMostSwitchCases));
}

/// The graph that a stream is being captured into, and the nodes that its next one must follow.
struct CapturePoint {
  explicit CapturePoint(cudaStream_t stream) {
    cudaStreamCaptureStatus status{};
    check_cuda(cudaStreamGetCaptureInfo(stream, &status, nullptr, &graph, &nodes, &edges, &count), "reading a capture");
  }

  cudaGraph_t graph = nullptr;
  const cudaGraphNode_t* nodes = nullptr;
  const cudaGraphEdgeData* edges = nullptr;
  size_t count = 0;
};

}  // namespace

void RowSwitch::capture(Queue queue, const std::function<void(Queue, int64_t)>& body) const {
  cudaGraphNodeParams params{cudaGraphNodeTypeConditional};
  cudaConditionalNodeParams& conditional = params.conditional;
  conditional.type = cudaGraphCondTypeSwitch;
  conditional.size = cases_;
  check_cuda(cudaGraphConditionalHandleCreate(&conditional.handle, CapturePoint(queue).graph), "making a condition");
  launch(queue, choose_case_kernel, {1, kWarp}, conditional.handle, live_, rows_, grain_);

  const CapturePoint point(queue);
  cudaGraphNode_t node = nullptr;
  check_cuda(cudaGraphAddNode(&node, point.graph, point.nodes, point.edges, point.count, &params), "adding a switch");
  check_cuda(cudaStreamUpdateCaptureDependencies(queue, &node, nullptr, 1, cudaStreamSetCaptureDependencies),
             "capturing past a switch");

  const Queue aside = queue.aside();
  for (int index = 0; index < cases_; ++index) {
    check_cuda(cudaStreamBeginCaptureToGraph(aside, conditional.phGraph_out[index], nullptr, nullptr, 0,
                                             cudaStreamCaptureModeThreadLocal),
               "beginning a case of a switch");
    cudaGraph_t captured = nullptr;
    try {
      body(aside, rows(index));
    } catch (...) {
      cudaStreamEndCapture(aside, &captured);
      throw;
    }
    check_cuda(cudaStreamEndCapture(aside, &captured), "capturing a case of a switch");
  }
}

#else

void RowSwitch::capture(Queue queue, const std::function<void(Queue, int64_t)>& body) const { body(queue, rows_); }

#endif

}  // namespace weft::detail::cuda
