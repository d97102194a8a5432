#pragma once

#include <optional>
#include <string>
#include <vector>

#include "weft/models/model_config.h"
#include "weft/nn/lora.h"
#include "weft/train/io/tensor_store.h"

// LoRA on a model of any family, as PEFT does it, and PEFT's folders.

namespace weft {

inline constexpr const char* kAdapterConfigFile = "adapter_config.json";
inline constexpr const char* kAdapterWeightsFile = "adapter_model.safetensors";

struct AdapterConfig {
  bool operator==(const AdapterConfig& other) const;

  LoraOptions lora;
  /// The linear layers that have an adapter, by their names in transformers and in the model's order. One of them may
  /// be several layers in weft, as GPT-2's c_attn is. Those then share their A.
  std::vector<std::string> modules;
};

/// The modules for an AdapterConfig whose paths, in weft or in transformers, end in one of the `patterns`, such as
/// "q_proj" or "layers.[0-3].mlp.*". With no patterns, they are all the linear layers of the blocks. Experts
/// and their routers are never among them.
std::vector<std::string> adapter_modules(const ModelConfig& config, const std::vector<std::string>& patterns = {});

/// `add_lora` on a model that `config` has built.
void add_adapter(LanguageModel& model, const ModelConfig& config, const AdapterConfig& adapter);

/// Throws if the adapter is on a head whose weight is tied to the embedding, which a merge would change too.
void check_can_merge(const ModelConfig& config, const AdapterConfig& adapter);

struct AdapterSource {
  AdapterConfig config;
  TensorStore weights;  ///< By the names in `adapter_state`, for `load_state`.
  double dropout = 0;   ///< PEFT's `lora_dropout`, which weft trains without.
};

/// Opens a folder that PEFT or weft has saved. A setting or a tensor that would change the result, and that weft
/// doesn't implement, is refused by name.
///
/// Beside an adapter on the head, PEFT saves the head's own weight. Such a folder needs the model's weights as `base`,
/// which must have the same values. An empty `base` stands for a model that is only a shape, and accepts any.
AdapterSource open_adapter(const std::string& folder, const ModelConfig& config,
                           const std::optional<TensorStore>& base = std::nullopt);

struct AdapterExportOptions {
  DType dtype = DType::f32;
  std::string base_model;  ///< Where PEFT's AutoPeftModel is to find the base: a folder, or a name on the Hub.
  /// A model's files, as in ExportOptions. The folder gets the tokenizer, the chat template and the like.
  StringMap files;
  StringMap metadata;  ///< For the header of the weights' file.
};

/// Makes the folder. Throws if it can't be written to, or if it holds a checkpoint, a model, or an adapter that weft
/// didn't export.
void prepare_adapter_folder(const std::string& folder);

/// Writes a folder that PEFT loads. Every rank calls this, and rank 0 holds the whole adapter while it writes. A
/// failure of the disk is a SharedError.
void export_adapter(const ModelConfig& config, const AdapterConfig& adapter, const StateDict& weights,
                    const std::string& folder, const AdapterExportOptions& options = {});
/// The same for weights on disk, such as a checkpoint's, with no mesh.
void export_adapter(const ModelConfig& config, const AdapterConfig& adapter, const TensorStore& weights,
                    const std::string& folder, const AdapterExportOptions& options = {});

}  // namespace weft
