#pragma once

#include "weft/kernels/attention_mask.h"
#include "weft/kernels/cuda/queue.h"
#include "weft/kernels/kernels.h"

// Our own kernels, each with the contract of its namesake in Kernels.

namespace weft::detail::cuda {

void map(Queue queue, const Formula& formula, std::span<const View> operands);
void sum(Queue queue, const UnaryOperands<>& args, SumOptions options);
void count(Queue queue, const UnaryOperands<>& args, CountOptions options);
void gemm(Queue queue, const GemmOperands<>& args, GemmOptions options);
void layer_norm(Queue queue, const NormOperands<>& args, NormOptions options);
void layer_norm_backward(Queue queue, const NormBackwardOperands<>& args, NormOptions options);
void rope(Queue queue, const RopeOperands<>& args, RopeOptions options);
void embedding(Queue queue, const EmbeddingOperands<>& args, VocabularyShard shard);
void embedding_backward(Queue queue, const EmbeddingBackwardOperands<>& args, VocabularyShard shard);
void pack_targets(Queue queue, const PackTargetsOperands<>& args);
void logit_statistics(Queue queue, const LogitStatisticsOperands<>& args, VocabularyShard shard);
void cross_entropy(Queue queue, const CrossEntropyOperands<>& args, VocabularyShard shard);
void random_normal(Queue queue, const OutputOperands<>& args, RandomOptions options);
void gather(Queue queue, const UnaryOperands<>& args, const Strides& strides);
void dropout(Queue queue, const DropoutOperands<>& args, const DropoutOptions& options);
void arange(Queue queue, const OutputOperands<>& args, ArangeOptions options);
void take_along(Queue queue, const IndexedOperands<>& args, IndexedDimension dim);
void add_along(Queue queue, const IndexedOperands<>& args, IndexedDimension dim);
void topk(Queue queue, const TopkOperands<>& args, TopkOptions options);
void sort_by_expert(Queue queue, const SortByExpertOperands<>& args, ExpertShard shard);
void grouped_gemm(Queue queue, const GroupedGemmOperands<>& args, GemmOptions options);
void dispatch(Queue queue, const DispatchOperands<>& args, ExpertPiece piece);
void combine(Queue queue, const CombineOperands<>& args, ExpertPiece piece);
void expert_swiglu(Queue queue, const ExpertSwiGluOperands<>& args, ExpertPiece piece);
void expert_swiglu_backward(Queue queue, const ExpertSwiGluBackwardOperands<>& args, ExpertPiece piece);

constexpr int kMaxHeadDim = 256;
constexpr int kMaxSeq = 1 << 29;  ///< Sums of a few positions fit an int.

/// The operands of attention, with q and k already rotated. The gradients are absent going forward.
struct Attention {
  View q, k, v, out;
  float* log_sum_exp = nullptr;  ///< [sequence, head, position], in natural logarithms, as cuDNN has it.
  AttentionOptions options;
  formulas::KeyLimits limits;
  View grad_out, grad_q, grad_k, grad_v;

  WEFT_HOST_DEVICE int64_t heads() const { return q.cols / options.head_dim; }
  WEFT_HOST_DEVICE int64_t kv_heads() const { return k.cols / options.head_dim; }
  WEFT_HOST_DEVICE int64_t sequences() const { return q.rows / options.seq; }
};

void attention(Queue queue, const Attention& operands);
void attention_backward(Queue queue, const Attention& operands);

}  // namespace weft::detail::cuda
