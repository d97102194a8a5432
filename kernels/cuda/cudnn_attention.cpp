#include "weft/kernels/cuda/cudnn_attention.h"

#include <cudnn_frontend.h>

#include <algorithm>
#include <map>
#include <optional>
#include <unordered_map>

#include "weft/kernels/row_formulas.h"
#include "weft/runtime/cuda/handles.h"
#include "weft/runtime/error.h"

namespace weft::cuda {
namespace {

namespace fe = cudnn_frontend;

constexpr size_t kOldestCudnn = 91600;  // Several releases before 9.16 have known faults in attention.

/// A tensor's index in Problem::views. cuDNN knows it by the next number, as 0 stands for none.
enum Slot { kQ, kK, kV, kOut, kGradOut, kGradQ, kGradK, kGradV, kStatistics };

/// Attention as cuDNN has it, where each KV head serves the same number of query heads.
struct Problem {
  std::vector<View> views;  ///< Going forward, they end with kOut.
  AttentionOptions options;

  bool is_backward() const { return views.size() > kGradOut; }
};

/// Leaves out the KV heads that no query head reads. Empty if cuDNN can't be given these operands.
std::optional<Problem> problem_of(const Attention& a) {
  const AttentionOptions& options = a.options;
  if (a.heads() == 0 || options.seq < 2 || options.head_dim % 8 != 0) return {};
  const int64_t first = formulas::kv_head_of(options, 0);
  const int64_t count = formulas::kv_head_of(options, a.heads() - 1) - first + 1;
  if (count > 1 && count * options.group != a.heads()) return {};

  const auto read = [&](View view) {
    view.data = view.row<BFloat16>(0) + first * options.head_dim;
    view.cols = count * options.head_dim;
    return view;
  };
  Problem problem{{a.q, read(a.k), read(a.v), a.out}, options};
  if (a.grad_out) problem.views.insert(problem.views.end(), {a.grad_out, a.grad_q, read(a.grad_k), read(a.grad_v)});

  const auto is_aligned = [](const void* data) { return reinterpret_cast<uintptr_t>(data) % 16 == 0; };
  const bool suits = std::ranges::all_of(problem.views, [&](const View& view) {
    return view.dtype == DType::bf16 && is_aligned(view.data) && view.stride % 8 == 0 &&
           view.rows * view.stride <= INT32_MAX;
  });
  if (!suits || !is_aligned(a.log_sum_exp)) return {};
  return problem;
}

std::vector<int64_t> key_of(const Problem& problem) {
  const AttentionOptions& options = problem.options;
  std::vector<int64_t> key{options.seq, options.head_dim, options.causal, options.window};
  for (const View& view : problem.views) key.insert(key.end(), {view.rows, view.cols, view.stride});
  return key;
}

/// Dimensions are always [sequence, head, position, element]; the strides say that heads lie side by side in a row.
void describe(fe::graph::Tensor_attributes& tensor, const Problem& problem, Slot slot) {
  const int64_t seq = problem.options.seq;
  const int64_t dim = problem.options.head_dim;
  const View& view = problem.views[slot == kStatistics ? kQ : slot];
  const int64_t sequences = view.rows / seq;
  const int64_t heads = view.cols / dim;
  tensor.set_name(fmt::format("tensor_{}", slot + 1)).set_uid(slot + 1);
  if (slot == kStatistics) {
    tensor.set_dim({sequences, heads, seq, 1}).set_stride({heads * seq, seq, 1, 1});
    tensor.set_data_type(fe::DataType_t::FLOAT);
  } else {
    tensor.set_dim({sequences, heads, seq, dim}).set_stride({seq * view.stride, dim, view.stride, 1});
  }
}

template <class Attributes>
Attributes attributes_for(const AttentionOptions& options) {
  Attributes attributes;
  attributes.set_name("attention").set_attn_scale(formulas::score_scale(options));
  if (!options.causal) return attributes;
  attributes.set_diagonal_alignment(fe::DiagonalAlignment_t::TOP_LEFT).set_diagonal_band_right_bound(0);
  if (options.window > 0 && options.window < options.seq) attributes.set_diagonal_band_left_bound(options.window);
  return attributes;
}

std::unique_ptr<fe::graph::Graph> graph_of(const Problem& problem) {
  auto graph = std::make_unique<fe::graph::Graph>();
  graph->set_io_data_type(fe::DataType_t::BFLOAT16)
      .set_intermediate_data_type(fe::DataType_t::FLOAT)
      .set_compute_data_type(fe::DataType_t::FLOAT);
  const auto input = [&](Slot slot) {
    fe::graph::Tensor_attributes tensor;
    describe(tensor, problem, slot);
    return graph->tensor(tensor);
  };
  const auto output = [&](const auto& tensor, Slot slot) { describe(tensor->set_output(true), problem, slot); };

  if (problem.is_backward()) {
    const auto [grad_q, grad_k, grad_v] =
        graph->sdpa_backward(input(kQ), input(kK), input(kV), input(kOut), input(kGradOut), input(kStatistics),
                             attributes_for<fe::graph::SDPA_backward_attributes>(problem.options));
    output(grad_q, kGradQ);
    output(grad_k, kGradK);
    output(grad_v, kGradV);
  } else {
    const auto [out, statistics] =
        graph->sdpa(input(kQ), input(kK), input(kV),
                    attributes_for<fe::graph::SDPA_attributes>(problem.options).set_generate_stats(true));
    output(out, kOut);
    output(statistics, kStatistics);
  }
  return graph;
}

void check_cudnn(cudnnStatus_t status) {
  if (status != CUDNN_STATUS_SUCCESS) {
    fail("cuDNN failed to start: {}. Deterministic kernels do without it.", cudnnGetErrorString(status));
  }
}

void check_cudnn(fe::error_t&& status) {
  if (status.is_bad()) fail("cuDNN's attention failed: {}. Deterministic kernels do without it.", status.get_message());
}

class FusedAttention final : public CudnnAttention {
 public:
  bool run(Queue queue, const Attention& operands) override {
    const std::optional<Problem> problem = problem_of(operands);
    if (!problem) return false;
    const fe::graph::Graph* graph = plan(queue, *problem);
    if (graph == nullptr) return false;

    if (problem->is_backward() && problem->views[kK].cols < operands.k.cols) {
      for (const View& grad : {operands.grad_k, operands.grad_v}) map(queue, formulas::Fill{}, {&grad, 1});
    }
    std::unordered_map<int64_t, void*> addresses{{kStatistics + 1, operands.log_sum_exp}};
    for (size_t slot = 0; slot < problem->views.size(); ++slot) addresses[slot + 1] = problem->views[slot].data;
    int64_t workspace_bytes = 0;
    check_cudnn(graph->get_workspace_size(workspace_bytes));
    check_cudnn(graph->execute(handle_.get(), addresses, queue.scratch(workspace_bytes)));
    return true;
  }

 private:
  /// Null if cuDNN has no kernel for the problem on this GPU.
  const fe::graph::Graph* plan(cudaStream_t stream, const Problem& problem) {
    if (!handle_) {
      cudnnHandle_t handle = nullptr;
      check_cudnn(cudnnCreate(&handle));
      handle_.reset(handle);
      check_cudnn(cudnnSetStream(handle, stream));
    }
    const auto [entry, is_new] = graphs_.try_emplace(key_of(problem));
    if (is_new) {
      auto graph = graph_of(problem);
      if (graph->build(handle_.get(), {fe::HeurMode_t::A}).is_good()) entry->second = std::move(graph);
    }
    return entry->second.get();
  }

  Owned<cudnnHandle_t, cudnnDestroy> handle_;
  std::map<std::vector<int64_t>, std::unique_ptr<fe::graph::Graph>> graphs_;
};

}  // namespace

std::unique_ptr<CudnnAttention> make_cudnn_attention() {
  if (cudnnGetVersion() < kOldestCudnn) return nullptr;
  return std::make_unique<FusedAttention>();
}

}  // namespace weft::cuda
