#pragma once

#include "weft/models/hugging_face.h"

namespace weft::cli {

/// The options that give a model another RoPE, to extend its context. They state the result, and not a step towards
/// it, so a resume can apply them again.
struct RopeChange {
  explicit operator bool() const { return scaling || factor || theta || original_seq; }

  /// Changes the model's config and its config.json, which checkpoints and exports copy. Of a model that has two RoPEs,
  /// the one for the layers without a window changes.
  void apply(ModelSource& model) const;

  std::optional<RopeScaling::Kind> scaling;
  std::optional<double> factor;
  std::optional<double> theta;
  std::optional<int64_t> original_seq;
};

/// As --rope-scaling takes them.
std::vector<std::pair<std::string, RopeScaling::Kind>> rope_scaling_names();

/// Such as "theta 10000, with yarn scaling by 4 from 8192 positions". It is empty for a model without RoPE.
std::string describe_rope(const ModelConfig& config);

}  // namespace weft::cli
