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

  void sum(View in, View out, SumOptions options) override { cuda::sum(queue(), in, out, options); }

  void gemm(View a, View b, View bias, View out, GemmOptions options) override {
    if (cublas_ ? cublas_->gemm(queue(), a, b, bias, out, options)
                : cuda::hopper::gemm(queue(), a, b, bias, out, options))
      return;
    cuda::gemm(queue(), a, b, bias, out, options);
  }

  void layer_norm(View x, View residual, View weight, View bias, View total, View out, View means, View inverse_rms,
                  NormOptions options) override {
    cuda::layer_norm(queue(), x, residual, weight, bias, total, out, means, inverse_rms, options, false);
  }

  void layer_norm_backward(View grad_out, View x, View weight, View means, View inverse_rms, View grad_x,
                           View grad_weight) override {
    cuda::layer_norm_backward(queue(), grad_out, x, weight, means, inverse_rms, grad_x, grad_weight);
  }

  void rope(View x, View table, View out, RopeOptions options) override { cuda::rope(queue(), x, table, out, options); }

  void attention(View q, View k, View v, View rope_table, View out, View log_sum_exp,
                 AttentionOptions options) override {
    if (q.size() == 0) return;
    cuda::Queue call = queue();
    cuda::Attention operands{q, k, v, out, log_sum_exp.row<float>(0), options};
    prepare(call, operands, rope_table);
    if (!cudnn_ || !cudnn_->run(call, operands)) cuda::attention(call, operands);
  }

  void attention_backward(View grad_out, View q, View k, View v, View rope_table, View out, View log_sum_exp,
                          View grad_q, View grad_k, View grad_v, AttentionOptions options) override {
    if (q.rows == 0) return;
    cuda::Queue call = queue();
    cuda::Attention operands{q, k, v, out, log_sum_exp.row<float>(0), options, grad_out, grad_q, grad_k, grad_v};
    prepare(call, operands, rope_table);
    if (!cudnn_ || !cudnn_->run(call, operands)) cuda::attention_backward(call, operands);
    if (!rope_table) return;
    for (const View& grad : {grad_q, grad_k}) cuda::rope(call, grad, rope_table, grad, {.inverse = true});
  }

  void embedding(View ids, View table, View out, VocabularyShard shard) override {
    cuda::embedding(queue(), ids, table, out, shard);
  }

  void embedding_backward(View grad_out, View ids, View grad_table, VocabularyShard shard) override {
    cuda::embedding_backward(queue(), grad_out, ids, grad_table, shard);
  }

  void logit_statistics(View logits, View targets, View statistics, VocabularyShard shard) override {
    cuda::logit_statistics(queue(), logits, targets, statistics, shard);
  }

  void cross_entropy(View logits, View targets, View statistics, View grad_loss, View losses, View grad_logits,
                     VocabularyShard shard) override {
    cuda::cross_entropy(queue(), logits, targets, statistics, grad_loss, losses, grad_logits, shard);
  }

  void random_normal(View out, RandomOptions options) override { cuda::random_normal(queue(), out, options); }

  void gather(View in, View out, Strides strides) override { cuda::gather(queue(), in, out, strides); }

  void dropout(View x, View counter, View samples, View out, DropoutOptions options) override {
    cuda::dropout(queue(), x, counter, samples, out, options);
  }

  void linear_add(View x, View weight, View bias, View residual, View out) override {
    if (!cublas_ && cuda::hopper::linear_add(queue(), x, weight, bias, residual, out)) return;
    Kernels::linear_add(x, weight, bias, residual, out);
  }

  void linear_swiglu(View x, View weights, View biases, View gate_up, View out) override {
    if (!cublas_ && cuda::hopper::linear_swiglu(queue(), x, weights, biases, gate_up, out)) return;
    Kernels::linear_swiglu(x, weights, biases, gate_up, out);
  }

  void linear_swiglu_backward(View grad_out, View weight, View gate, View up, View grad_gate, View grad_up) override {
    if (!cublas_ && cuda::hopper::linear_swiglu_backward(queue(), grad_out, weight, gate, up, grad_gate, grad_up))
      return;
    Kernels::linear_swiglu_backward(grad_out, weight, gate, up, grad_gate, grad_up);
  }

  void sum_layer_norm(View terms, View residual, View weight, View bias, View total, View out, View means,
                      View inverse_rms, NormOptions options) override {
    if (cublas_) return Kernels::sum_layer_norm(terms, residual, weight, bias, total, out, means, inverse_rms, options);
    cuda::layer_norm(queue(), terms, residual, weight, bias, total, out, means, inverse_rms, options, true);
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
      cuda::rope(call, *view, rope_table, rotated, {});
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
