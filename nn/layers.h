#pragma once

#include "weft/dtensor/ops.h"
#include "weft/nn/module.h"

namespace weft {

struct LinearOptions {
  bool bias = false;
  float deviation = 0.02F;  ///< Of fresh weights.
};

/// How a Linear multiplies. Tensor parallel styles replace the default, which is the op `linear`.
struct LinearProduct {
  std::function<std::vector<DTensor>(const DTensor& x, const std::vector<LinearWeights>&, const LinearEpilogue&)> run;
  bool joins = true;  ///< Whether `run` takes several layers' weights at once.
};

class Linear : public Layer<Linear> {
 public:
  static constexpr const char* kLoraA = "lora_A";
  static constexpr const char* kLoraB = "lora_B";

  Linear(int64_t in, int64_t out, LinearOptions options = {});
  DTensor forward(const DTensor& x) const { return multiply(x, {values()}, {})[0]; }

  using Layer::operator();
  /// residual + (*this)(x), which may be one kernel. Hooks see the layer's own output, without the residual.
  DTensor operator()(const OpArgument& x, const DTensor& residual) const;

  /// Gives it a LoRA adapter, which adds `scale * lora_b lora_a` to the weight and starts at zero. See `add_lora`.
  void add_adapter(int64_t rank, float scale);
  /// Its parameters, as the op `linear` takes them.
  LinearWeights values() const {
    return {weight.gemm_value(), bias.value(), {lora_a.value(), lora_b.value(), lora_scale_}, weight.gemm_dtype()};
  }

  void set_product(LinearProduct product) { product_ = std::move(product); }
  /// Whether `project` may make it one op with other layers.
  bool joins() const { return product_.joins && !has_hooks(); }
  /// Multiplies x by any weights in this layer's way, without its hooks.
  std::vector<DTensor> multiply(const DTensor& x, const std::vector<LinearWeights>& projections,
                                const LinearEpilogue& epilogue) const;

  Parameter weight;  ///< [out, in]
  Parameter bias;
  Parameter lora_a;  ///< [rank, in], named "lora_A". It is absent without an adapter, as the next is.
  Parameter lora_b;  ///< [out, rank], named "lora_B".

 private:
  float lora_scale_ = 0;
  LinearProduct product_;
};

/// Calls each layer on x, as one op where none of them has hooks.
std::vector<DTensor> project(const OpArgument& x, std::initializer_list<std::reference_wrapper<const Linear>> layers);
/// swiglu(gate(x), up(x)), which may be one kernel.
DTensor project_swiglu(const OpArgument& x, const Linear& gate, const Linear& up);

/// The loss of the logits head(x), which are never all in memory. `head` must have no bias. Its hooks
/// run, and see the sum and the count as outputs. A head with an adapter does keep its logits.
Loss linear_cross_entropy(const OpArgument& x, const Linear& head, const DTensor& targets);
/// The same with a loss for each target, which is the one output that the hooks see.
DTensor linear_cross_entropy_per_token(const OpArgument& x, const Linear& head, const DTensor& targets);

struct EmbeddingOptions {
  float deviation = 0.02F;
  int64_t padding_id = -1;  ///< Looking it up gives its row no gradient. Negative for none.
};

class Embedding : public Layer<Embedding> {
 public:
  Embedding(int64_t vocabulary, int64_t width, EmbeddingOptions options = {});
  DTensor forward(const DTensor& ids) const;

  /// Takes the ids and the padding id, and returns the rows.
  using Lookup = std::function<DTensor(const DTensor& ids, int64_t padding_id)>;
  /// Replaces the op `embedding` on weight.value(). `fully_shard` does this, so that it need not gather a large table.
  void set_lookup(Lookup lookup) { lookup_ = std::move(lookup); }

  Parameter weight;  ///< [vocabulary, width]

 private:
  int64_t padding_id_;
  Lookup lookup_;
};

class RmsNorm : public Layer<RmsNorm> {
 public:
  /// It multiplies by `offset` + weight, which starts at 1.
  explicit RmsNorm(int64_t width, float epsilon = 1e-5F, float offset = 0);
  DTensor forward(const DTensor& x) const { return rms_norm(x, weight.value(), epsilon_, offset_); }
  /// {norm(x + branch), x + branch}
  std::array<DTensor, 2> forward(const DTensor& x, const DTensor& branch) const {
    return add_rms_norm(x, branch, weight.value(), epsilon_, offset_);
  }

  Parameter weight;

 private:
  float epsilon_, offset_;
};

struct LayerNormOptions {
  float epsilon = 1e-5F;
  bool bias = true;
};

class LayerNorm : public Layer<LayerNorm> {
 public:
  explicit LayerNorm(int64_t width, LayerNormOptions options = {});
  DTensor forward(const DTensor& x) const { return layer_norm(x, weight.value(), bias.value(), epsilon_); }
  /// {norm(x + branch), x + branch}
  std::array<DTensor, 2> forward(const DTensor& x, const DTensor& branch) const {
    return add_layer_norm(x, branch, weight.value(), bias.value(), epsilon_);
  }

  Parameter weight;
  Parameter bias;

 private:
  float epsilon_;
};

/// Acts in Trainer::step and inside a TrainingMode, and passes its input on elsewhere.
class Dropout : public Layer<Dropout> {
 public:
  explicit Dropout(float probability) : probability_(probability) {}
  DTensor forward(const DTensor& x) const { return dropout(x, probability_); }

 private:
  float probability_;
};

}  // namespace weft
