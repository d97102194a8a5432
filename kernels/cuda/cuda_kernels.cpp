#include "weft/kernels/cuda/cuda_kernels.h"

#include <optional>

#include "weft/kernels/cuda/cublas_gemm.h"
#include "weft/kernels/cuda/cudnn_attention.h"
#include "weft/kernels/cuda/hopper/hopper.h"
#include "weft/kernels/cuda/launchers.h"
#include "weft/runtime/error.h"

namespace weft {
namespace {

/// Offers each call to the library that serves it, if there is one, and otherwise runs our own kernel.
class CudaKernels final : public Kernels {
 public:
  CudaKernels(Device& device, const KernelOptions& options) : workspace_(device) {
    if (options.linear != LinearKernels::custom) cublas_.emplace();
    if (!options.deterministic) cudnn_ = cuda::make_cudnn_attention();
  }

  void map(const Formula& formula, std::span<const View> operands) override { cuda::map(queue(), formula, operands); }

  void sum(const UnaryOperands<>& args, SumOptions options) override { cuda::sum(queue(), args, options); }

  void count(const UnaryOperands<>& args, CountOptions options) override { cuda::count(queue(), args, options); }

  void gemm(const GemmOperands<>& args, GemmOptions options) override {
    if (cublas_ ? cublas_->gemm(queue(), args.a, args.b, args.bias, args.out, options)
                : cuda::hopper::gemm(queue(), args.a, args.b, args.bias, args.out, options))
      return;
    cuda::gemm(queue(), args, options);
  }

  void layer_norm(const NormOperands<>& args, NormOptions options) override {
    cuda::layer_norm(queue(), args, options);
  }

  void layer_norm_backward(const NormBackwardOperands<>& args) override { cuda::layer_norm_backward(queue(), args); }

  void rope(const RopeOperands<>& args, RopeOptions options) override { cuda::rope(queue(), args, options); }

  void attention(const AttentionOperands<>& args, AttentionOptions options) override {
    if (args.q.size() == 0) return;
    cuda::Queue call = queue();
    cuda::Attention operands{args.q, args.k, args.v, args.out, args.log_sum_exp.row<float>(0), options};
    prepare(call, operands, args.rope_table);
    if (!cudnn_ || !cudnn_->run(call, operands)) cuda::attention(call, operands);
  }

  void attention_backward(const AttentionBackwardOperands<>& args, AttentionOptions options) override {
    if (args.q.rows == 0) return;
    cuda::Queue call = queue();
    cuda::Attention operands{args.q,  args.k,        args.v,      args.out,    args.log_sum_exp.row<float>(0),
                             options, args.grad_out, args.grad_q, args.grad_k, args.grad_v};
    prepare(call, operands, args.rope_table);
    if (!cudnn_ || !cudnn_->run(call, operands)) cuda::attention_backward(call, operands);
    if (!args.rope_table) return;
    for (const View& grad : {args.grad_q, args.grad_k})
      cuda::rope(call, {.x = grad, .table = args.rope_table, .out = grad}, {.inverse = true});
  }

  void embedding(const EmbeddingOperands<>& args, VocabularyShard shard) override {
    cuda::embedding(queue(), args, shard);
  }

  void embedding_backward(const EmbeddingBackwardOperands<>& args, VocabularyShard shard) override {
    cuda::embedding_backward(queue(), args, shard);
  }

  void logit_statistics(const LogitStatisticsOperands<>& args, VocabularyShard shard) override {
    cuda::logit_statistics(queue(), args, shard);
  }

  void cross_entropy(const CrossEntropyOperands<>& args, VocabularyShard shard) override {
    cuda::cross_entropy(queue(), args, shard);
  }

  void random_normal(const RandomOperands<>& args, RandomOptions options) override {
    cuda::random_normal(queue(), args, options);
  }

  void gather(const UnaryOperands<>& args, Strides strides) override { cuda::gather(queue(), args, strides); }

  void dropout(const DropoutOperands<>& args, DropoutOptions options) override {
    cuda::dropout(queue(), args, options);
  }

  void linear_add(const LinearAddOperands<>& args) override {
    if (!cublas_ && cuda::hopper::linear_add(queue(), args.x, args.weight, args.bias, args.residual, args.out)) return;
    Kernels::linear_add(args);
  }

  void linear_swiglu(const LinearSwiGluOperands<>& args) override {
    if (!cublas_ && cuda::hopper::linear_swiglu(queue(), args.x, args.weights, args.biases, args.gate_up, args.out))
      return;
    Kernels::linear_swiglu(args);
  }

  void linear_swiglu_backward(const LinearSwiGluBackwardOperands<>& args) override {
    if (!cublas_ && cuda::hopper::linear_swiglu_backward(queue(), args.grad_out, args.weight, args.gate, args.up,
                                                         args.grad_gate, args.grad_up))
      return;
    Kernels::linear_swiglu_backward(args);
  }

 private:
  cuda::Queue queue() { return cuda::Queue(workspace_); }

  /// Checks the limits, and replaces q and k with rotated copies.
  static void prepare(cuda::Queue& call, cuda::Attention& operands, View rope_table) {
    const AttentionOptions& options = operands.options;
    check(options.head_dim <= cuda::kMaxHeadDim && options.seq <= cuda::kMaxSeq,
          "attention: on CUDA a head has at most {} elements and a sequence {} tokens, not {} and {}; use the CPU.",
          cuda::kMaxHeadDim, cuda::kMaxSeq, options.head_dim, options.seq);
    if (!rope_table) return;
    for (View* view : {&operands.q, &operands.k}) {
      const View rotated = call.scratch(view->rows, view->cols, view->dtype);
      cuda::rope(call, {.x = *view, .table = rope_table, .out = rotated}, {});
      *view = rotated;
    }
  }

  cuda::Workspace workspace_;
  std::optional<cuda::CublasGemm> cublas_;
  std::unique_ptr<cuda::CudnnAttention> cudnn_;
};

}  // namespace

std::unique_ptr<Kernels> make_cuda_kernels(Device& device, const KernelOptions& options) {
  return std::make_unique<CudaKernels>(device, options);
}

}  // namespace weft
