#pragma once

#include "weft/dtensor/ops.h"
#include "weft/nn/module.h"

namespace weft {

struct LinearOptions {
  bool bias = false;
  float deviation = 0.02F;  ///< Of fresh weights.
};

class Linear : public Layer<Linear> {
 public:
  Linear(int64_t in, int64_t out, LinearOptions options = {});
  DTensor forward(const DTensor& x) const { return linear(x, weight.value(), bias.value()); }

  Parameter weight;  ///< [out, in]
  Parameter bias;
};

/// Calls each layer on x, as one op where none of them has hooks.
std::vector<DTensor> project(const ModuleInput& x, std::initializer_list<std::reference_wrapper<const Linear>> layers);

/// The loss of the logits head(x), which are never all in memory. `head` must have no bias. Its hooks
/// run, and see the sum and the count as outputs.
Loss linear_cross_entropy(const ModuleInput& x, const Linear& head, const DTensor& targets);

struct EmbeddingOptions {
  float deviation = 0.02F;
  int64_t padding_id = -1;  ///< Looking it up gives its row no gradient. Negative for none.
};

class Embedding : public Layer<Embedding> {
 public:
  Embedding(int64_t vocabulary, int64_t width, EmbeddingOptions options = {});
  /// A table that is an FSDP unit of its own is not gathered if sending the rows that `ids` name costs less.
  DTensor forward(const DTensor& ids) const;

  Parameter weight;  ///< [vocabulary, width]

 private:
  int64_t padding_id_;
};

class RmsNorm : public Layer<RmsNorm> {
 public:
  explicit RmsNorm(int64_t width, float epsilon = 1e-5F);
  DTensor forward(const DTensor& x) const { return rms_norm(x, weight.value(), epsilon_); }
  /// {norm(x + branch), x + branch}
  std::array<DTensor, 2> forward(const DTensor& x, const DTensor& branch) const {
    return add_rms_norm(x, branch, weight.value(), epsilon_);
  }

  Parameter weight;

 private:
  float epsilon_;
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
