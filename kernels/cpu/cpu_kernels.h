#pragma once

#include "weft/kernels/cpu/library_gemm.h"
#include "weft/kernels/cpu/workers.h"
#include "weft/kernels/kernels.h"

namespace weft::cpu {

/// Each kernel has finished when its call returns. Its bits depend on the number of threads and on the CPU's vectors.
class CpuKernels final : public Kernels {
 public:
  CpuKernels(Device& device, const KernelOptions& options) : workers_(device, options.threads, options.spin) {}

  void map(const Formula& formula, std::span<const View> operands) override;
  void sum(View in, View out, SumOptions options) override;
  void gemm(View a, View b, View bias, View out, GemmOptions options) override;
  void layer_norm(View x, View residual, View weight, View bias, View total, View out, View means, View inverse_rms,
                  NormOptions options) override;
  void layer_norm_backward(View grad_out, View x, View weight, View means, View inverse_rms, View grad_x,
                           View grad_weight) override;
  void rope(View x, View table, View out, RopeOptions options) override;
  void attention(View q, View k, View v, View rope_table, View out, View log_sum_exp,
                 AttentionOptions options) override;
  void attention_backward(View grad_out, View q, View k, View v, View rope_table, View out, View log_sum_exp,
                          View grad_q, View grad_k, View grad_v, AttentionOptions options) override;
  void embedding(View ids, View table, View out, VocabularyShard shard) override;
  void embedding_backward(View grad_out, View ids, View grad_table, VocabularyShard shard) override;
  void logit_statistics(View logits, View targets, View statistics, VocabularyShard shard) override;
  void cross_entropy(View logits, View targets, View statistics, View grad_loss, View losses, View grad_logits,
                     VocabularyShard shard) override;
  void random_normal(View out, RandomOptions options) override;
  void gather(View in, View out, Strides strides) override;
  void dropout(View x, View counter, View samples, View out, DropoutOptions options) override;

 private:
  Workers workers_;
  std::unique_ptr<LibraryGemm> library_gemm_ = make_library_gemm();
};

}  // namespace weft::cpu
