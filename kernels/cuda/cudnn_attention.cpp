#include "weft/kernels/cuda/cudnn_attention.h"

#include <cudnn_frontend.h>

#include <bit>
#include <map>
#include <unordered_map>

#include "weft/kernels/row_formulas.h"
#include "weft/runtime/cuda/handles.h"
#include "weft/runtime/error.h"

namespace weft::detail::cuda {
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

/// Leaves out the KV heads that no query head reads.
Problem problem_of(const Attention& a) {
  const int64_t first = formulas::kv_head_of(a.options, 0);
  const int64_t count = formulas::kv_head_of(a.options, a.heads() - 1) - first + 1;
  const auto read = [&](View view) {
    view.data = view.row<BFloat16>(0) + first * a.options.head_dim;
    view.cols = count * a.options.head_dim;
    return view;
  };
  Problem problem{{a.q, read(a.k), read(a.v), a.out}, a.options};
  if (a.grad_out) problem.views.insert(problem.views.end(), {a.grad_out, a.grad_q, read(a.grad_k), read(a.grad_v)});
  return problem;
}

/// Why the operands can't be given to cuDNN, or an empty string.
std::string unsuited(const Attention& a, const Problem& problem) {
  if (const size_t version = cudnnGetVersion(); version < kOldestCudnn) {
    return fmt::format("its version is {}.{}, and attention needs 9.16 or later", version / 10000, version / 100 % 100);
  }
  if (a.options.head_dim % 8 != 0) return "the head size is not a multiple of 8";
  const int64_t kv_heads = problem.views[kK].cols / a.options.head_dim;
  if (kv_heads > 1 && kv_heads * a.options.group != a.heads()) {
    return "this rank's query heads fall unevenly on its KV heads";
  }
  const auto is_aligned = [](const void* data) { return reinterpret_cast<uintptr_t>(data) % 16 == 0; };
  if (!is_aligned(a.log_sum_exp)) return "the statistics are not aligned to 16 bytes";
  for (const View& view : problem.views) {
    if (!is_aligned(view.data) || view.stride % 8 != 0) return "the rows are not aligned to 16 bytes";
    if (view.rows * view.stride > INT32_MAX) return "an operand spans more than 2^31 elements";
  }
  // It depends on the scores, so the self-check can't be relied on to meet it. See pytorch/pytorch#196678.
  if (problem.is_backward() && !a.options.causal && (a.options.seq % 128 == 64 || a.options.keys() % 128 == 64)) {
    return "without a causal mask, its backward pass may give NaN at this length of sequence";
  }
  return {};
}

std::vector<int64_t> key_of(const Problem& problem) {
  const AttentionOptions& options = problem.options;
  std::vector<int64_t> key{options.seq, options.head_dim, options.causal, options.window,
                           std::bit_cast<int32_t>(options.scale)};
  for (const View& view : problem.views) key.insert(key.end(), {view.rows, view.cols, view.stride});
  return key;
}

/// Dimensions are always [sequence, head, position, element]; the strides say that heads lie side by side in a row.
void describe(fe::graph::Tensor_attributes& tensor, const Problem& problem, Slot slot) {
  const int64_t dim = problem.options.head_dim;
  const View& view = problem.views[slot == kStatistics ? kQ : slot];
  const int64_t sequences = problem.views[kQ].rows / problem.options.seq;
  const int64_t seq = view.rows / sequences;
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

std::unique_ptr<fe::graph::Graph> graph_of(const Problem& problem, bool deterministic) {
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
                             attributes_for<fe::graph::SDPA_backward_attributes>(problem.options)
                                 .set_deterministic_algorithm(deterministic));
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
    fail("cuDNN failed to start: {}. Use --no-cudnn to do without it.", cudnnGetErrorString(status));
  }
}

void check_cudnn(fe::error_t&& status) {
  if (status.is_bad()) fail("cuDNN's attention failed: {}. Use --no-cudnn to do without it.", status.get_message());
}

class FusedAttention final : public CudnnAttention {
 public:
  explicit FusedAttention(bool deterministic) : deterministic_(deterministic) {}

  bool is_meant_for(Queue queue, const Attention& operands) override {
    if (!CudnnAttention::is_meant_for(queue, operands)) return false;
    if (!deterministic_ || !operands.grad_out) return true;
    // The deterministic backward pass, which is not offered before Hopper, keeps a seq x seq matrix for each head. Its
    // limit is a share of the GPU's whole memory, because a choice by what is free would vary from run to run.
    if (attribute_of_gpu(cudaDevAttrComputeCapabilityMajor) < 9) return false;
    if (!refusal(queue, operands).empty()) return true;
    constexpr size_t kShareOfMemory = 32;
    size_t free = 0, total = 0;
    check_cuda(cudaMemGetInfo(&free, &total), "asking for the GPU's memory");
    return static_cast<size_t>(plan_for(queue, problem_of(operands)).workspace_bytes) <= total / kShareOfMemory;
  }

  std::string refusal(Queue queue, const Attention& operands) override {
    const Problem problem = problem_of(operands);
    const std::string reason = unsuited(operands, problem);
    return reason.empty() ? plan_for(queue, problem).refusal : reason;
  }

  void run(Queue queue, const Attention& operands) override {
    const Problem problem = problem_of(operands);
    const Plan& plan = plan_for(queue, problem);
    if (problem.is_backward() && problem.views[kK].cols < operands.k.cols) {
      for (const View& grad : {operands.grad_k, operands.grad_v}) map(queue, formulas::Fill{}, {&grad, 1});
    }
    std::unordered_map<int64_t, void*> addresses{{kStatistics + 1, operands.log_sum_exp}};
    for (size_t slot = 0; slot < problem.views.size(); ++slot) addresses[slot + 1] = problem.views[slot].data;
    check_cudnn(plan.graph->execute(handle_.get(), addresses, queue.scratch(plan.workspace_bytes)));
  }

 private:
  struct Plan {
    std::unique_ptr<fe::graph::Graph> graph;
    int64_t workspace_bytes = 0;
    std::string refusal;
  };

  const Plan& plan_for(cudaStream_t stream, const Problem& problem) {
    const std::vector<int64_t> key = key_of(problem);
    if (const auto known = plans_.find(key); known != plans_.end()) return known->second;
    if (!handle_) {
      cudnnHandle_t handle = nullptr;
      check_cudnn(cudnnCreate(&handle));
      handle_.reset(handle);
      check_cudnn(cudnnSetStream(handle, stream));
    }
    Plan plan{graph_of(problem, deterministic_)};
    fe::error_t status = plan.graph->build(handle_.get(), {fe::HeurMode_t::A, fe::HeurMode_t::FALLBACK});
    if (status.is_good()) {
      check_cudnn(plan.graph->get_workspace_size(plan.workspace_bytes));
    } else {
      plan.refusal = fmt::format("it has no kernel for this on this GPU ({})", status.get_message());
    }
    return plans_.emplace(key, std::move(plan)).first->second;
  }

  bool deterministic_;
  Owned<cudnnHandle_t, cudnnDestroy> handle_;
  std::map<std::vector<int64_t>, Plan> plans_;
};

}  // namespace

std::unique_ptr<CudnnAttention> make_cudnn_attention(bool deterministic) {
  return std::make_unique<FusedAttention>(deterministic);
}

}  // namespace weft::detail::cuda
