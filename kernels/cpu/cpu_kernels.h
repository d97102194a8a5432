#pragma once

#include <map>
#include <tuple>

#include "weft/kernels/cpu/library_gemm.h"
#include "weft/kernels/cpu/workers.h"
#include "weft/kernels/kernels.h"

namespace weft::detail::cpu {

/// Each kernel has finished when its call returns. Its bits depend on the number of threads and on the CPU's vectors.
class CpuKernels final : public Kernels {
 public:
  CpuKernels(Device& device, const KernelOptions& options) : workers_(device, options.threads, options.spin) {}

  void map(const Formula& formula, std::span<const View> operands) override;
  void sum(const UnaryOperands<>& args, SumOptions options) override;
  void count(const UnaryOperands<>& args, CountOptions options) override;
  void gemm(const GemmOperands<>& args, GemmOptions options) override;
  void quantize(const UnaryOperands<>& args) override;
  void dequantize(const UnaryOperands<>& args) override;
  void check_can_quantize() const override;
  void layer_norm(const NormOperands<>& args, NormOptions options) override;
  void layer_norm_backward(const NormBackwardOperands<>& args, NormOptions options) override;
  void rope(const RopeOperands<>& args, RopeOptions options) override;
  void attention(const AttentionOperands<>& args, AttentionOptions options) override;
  void attention_backward(const AttentionBackwardOperands<>& args, AttentionOptions options) override;
  void embedding(const EmbeddingOperands<>& args, VocabularyShard shard) override;
  void embedding_backward(const EmbeddingBackwardOperands<>& args, VocabularyShard shard) override;
  void pack_targets(const PackTargetsOperands<>& args) override;
  void logit_statistics(const LogitStatisticsOperands<>& args, VocabularyShard shard) override;
  void cross_entropy(const CrossEntropyOperands<>& args, VocabularyShard shard) override;
  void random_normal(const OutputOperands<>& args, RandomOptions options) override;
  void gather(const UnaryOperands<>& args, Strides strides) override;
  void dropout(const DropoutOperands<>& args, DropoutOptions options) override;
  void arange(const OutputOperands<>& args, ArangeOptions options) override;
  void take_along(const IndexedOperands<>& args, IndexedDimension dim) override;
  void add_along(const IndexedOperands<>& args, IndexedDimension dim) override;
  void topk(const TopkOperands<>& args, TopkOptions options) override;
  void sort_by_expert(const SortByExpertOperands<>& args, ExpertShard shard) override;
  void grouped_gemm(const GroupedGemmOperands<>& args, GemmOptions options) override;
  void dispatch(const DispatchOperands<>& args, ExpertPiece piece) override;
  void combine(const CombineOperands<>& args, ExpertPiece piece) override;
  void expert_swiglu(const ExpertSwiGluOperands<>& args, ExpertPiece piece) override;
  void expert_swiglu_backward(const ExpertSwiGluBackwardOperands<>& args, ExpertPiece piece) override;

 private:
  Workers workers_;
  std::unique_ptr<LibraryGemm> library_gemm_ = make_library_gemm();
  /// For each shape of grouped GEMM that has been met, the scratch memory of one thread.
  std::map<std::tuple<int64_t, int64_t, int64_t, DType, DType, bool, bool, bool>, int64_t> grouped_scratch_;
};

}  // namespace weft::detail::cpu
