#pragma once

#include <optional>
#include <string>
#include <vector>

#include "weft/models/llama_config.h"
#include "weft/models/model_config.h"
#include "weft/train/io/tensor_store.h"

namespace weft {

inline constexpr int64_t kMaxConfigBytes = 1 << 20;
inline constexpr const char* kConfigFile = "config.json";
inline constexpr const char* kWeightsFile = "model.safetensors";
inline constexpr const char* kWeightsIndexFile = "model.safetensors.index.json";

/// A model as it is before training.
struct ModelSource {
  ModelConfig config;
  StringMap files;                     ///< The contents of config.json and of the other files, by path in the folder.
  std::optional<TensorStore> weights;  ///< By path in the module, all checked against `config`. None for fresh weights.
  std::vector<std::string> left_out;   ///< Files of the folder that are too large or too many to hold, or unreadable.

  bool has_tokenizer() const;
  /// Whether the bytes of text are tokens to this model. They are if its tokenizer says so, and without one if it is
  /// fresh, has a vocabulary of bytes, or was trained on them.
  bool reads_bytes() const;
};

/// Opens a Hugging Face folder, a config.json alone or a preset. No weights are read into memory. `others` are paths
/// that may lie in the folder without being part of the model, such as a run's data and logs.
ModelSource open_model(const std::string& folder_config_or_preset, const std::vector<std::string>& others = {});

/// The weights in a Hugging Face folder, by path in the module. A missing, misshapen or surplus tensor is an error.
TensorStore open_model_weights(const std::string& folder, const ModelConfig& config);

/// A ModelSource of the Llama family, whose config is a struct that can be changed.
struct LlamaSource {
  LlamaConfig config;
  StringMap files;
  std::optional<TensorStore> weights;
};

/// `open_model`, for a Llama, Mistral, Qwen2 or Qwen3.
LlamaSource open_llama(const std::string& folder_config_or_preset);

}  // namespace weft
