#pragma once

#include "weft/kernels/cuda/queue.h"
#include "weft/kernels/kernels.h"

// Our own kernels, each with the contract of its namesake in Kernels.

namespace weft::cuda {

void map(Queue queue, const Formula& formula, std::span<const View> operands);
void sum(Queue queue, View in, View out, SumOptions options);
void gemm(Queue queue, View a, View b, View bias, View out, GemmOptions options);
/// If `summed`, it is sum_layer_norm.
void layer_norm(Queue queue, View x, View residual, View weight, View bias, View total, View out, View means,
                View inverse_rms, NormOptions options, bool summed);
void layer_norm_backward(Queue queue, View grad_out, View x, View weight, View means, View inverse_rms, View grad_x,
                         View grad_weight);
void rope(Queue queue, View x, View table, View out, RopeOptions options);
void embedding(Queue queue, View ids, View table, View out, VocabularyShard shard);
void embedding_backward(Queue queue, View grad_out, View ids, View grad_table, VocabularyShard shard);
void logit_statistics(Queue queue, View logits, View targets, View statistics, VocabularyShard shard);
void cross_entropy(Queue queue, View logits, View targets, View statistics, View grad_loss, View losses,
                   View grad_logits, VocabularyShard shard);
void random_normal(Queue queue, View out, RandomOptions options);
void gather(Queue queue, View in, View out, const Strides& strides);
void dropout(Queue queue, View x, View counter, View samples, View out, const DropoutOptions& options);

constexpr int kMaxHeadDim = 256;
constexpr int kMaxSeq = 1 << 29;  ///< Sums of a few positions fit an int.

/// The operands of attention, with q and k already rotated. The gradients are absent going forward.
struct Attention {
  View q, k, v, out;
  float* log_sum_exp = nullptr;  ///< [sequence, head, position], in natural logarithms, as cuDNN has it.
  AttentionOptions options;
  View grad_out, grad_q, grad_k, grad_v;

  WEFT_HOST_DEVICE int64_t heads() const { return q.cols / options.head_dim; }
  WEFT_HOST_DEVICE int64_t kv_heads() const { return k.cols / options.head_dim; }
  WEFT_HOST_DEVICE int64_t sequences() const { return q.rows / options.seq; }
};

void attention(Queue queue, const Attention& operands);
void attention_backward(Queue queue, const Attention& operands);

}  // namespace weft::cuda
