#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "weft/models/language_model.h"
#include "weft/train/io/safetensors.h"

namespace weft {

namespace detail {
struct ModelFamily;
}  // namespace detail

/// What a config.json says to code that works with every family.
struct ModelTraits {
  int64_t vocab_size = 0;
  int64_t max_positions = 0;  ///< The longest sequence that the model is meant for.
  /// Whether it has a table with a row for each of these positions, so that it can't take a longer document at all.
  bool learns_positions = false;
  int64_t experts = 0;  ///< In each sparse layer; 0 for a dense model.
  /// Of the experts' balancing loss. It is a setting of training, which may be changed before `build`.
  float balance_weight = 0;
  std::optional<std::string> training_notice;  ///< How training it here differs from what the config asks for.
  std::optional<std::string> export_problem;   ///< Why transformers would refuse to load it, with the way out.
};

/// The shape and settings of a model of any family.
class ModelConfig : public ModelTraits {
 public:
  ModelConfig() = default;
  /// Reads a Hugging Face config.json, old or new, as transformers does. A setting that would change the result and
  /// that weft doesn't implement is refused by name. `source` is what errors call the file.
  static ModelConfig parse(std::string_view text, const std::string& source);

  /// A config.json that old and new releases of transformers read as this model, with weights in `dtype`. Keys of
  /// `original` that weft has no use for, such as the special tokens, are kept.
  std::string to_json(DType dtype, std::string_view original = "{}") const;

  /// The model, which has no memory until it is materialized.
  std::unique_ptr<LanguageModel> build() const;

  /// The model's parameters, by their paths in it. A tied head isn't one.
  std::vector<TensorSpec> tensors(DType dtype = DType::f32) const;
  int64_t parameter_count() const { return outline_->parameter_count(); }
  int64_t active_parameter_count() const { return outline_->active_parameter_count(); }
  double flops_per_token(int64_t seq) const { return outline_->flops_per_token(seq); }

  const detail::ModelFamily& definition() const;
  /// Whether the two compute the same from the same weights, and start from the same fresh ones.
  bool operator==(const ModelConfig& other) const { return settings_ == other.settings_; }

  std::string family;  ///< Hugging Face's `model_type`.

 private:
  std::string settings_;  ///< A config.json with only the keys that shape the model, and all of those.
  std::shared_ptr<LanguageModel> outline_;  ///< Never materialized. The names and shapes of parameters come from it.
};

}  // namespace weft
