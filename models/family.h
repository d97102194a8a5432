#pragma once

#include <nlohmann/json_fwd.hpp>

#include "weft/models/model_config.h"
#include "weft/train/io/json.h"

namespace weft::detail {

/// The tensor in which transformers keeps a parameter. Several parameters may name one tensor, which then holds their
/// rows one after another, in the order of `named_parameters`.
struct StoredName {
  std::string name;
  bool transposed = false;  ///< The tensor is the transpose of those rows.
  /// There is a tensor for each index of the parameter's first dimension, and `name` has a `*` where that index goes.
  bool unstacked = false;
};

/// From the path of a parameter or a module to its name after the prefix. Null if they are all the same.
using Naming = StoredName (*)(const std::string& path);

/// All that is particular to a family of models. The parallel plan comes with the model, as LanguageModel::plan.
struct ModelFamily {
  /// Checks a config.json, and refuses by name what the model doesn't implement.
  ModelTraits (*read_config)(const JsonField& config);
  /// Sets in `root` every key that shapes the model, as old and new releases of transformers spell it.
  void (*write_config)(const JsonField& config, nlohmann::json& root);
  /// The model's first parameter is its table of tokens.
  std::unique_ptr<LanguageModel> (*build)(const JsonField& config);

  /// What transformers puts before every name but the head's.
  const char* prefix;
  Naming stored_name = nullptr;
  /// Where transformers may save the model in a second layout, the names in that one. It is read, and never written.
  Naming other_stored_name = nullptr;
  /// Patterns for the buffers that old releases of transformers saved, and that none reads back.
  std::vector<const char*> unread_buffers;
};

const ModelFamily& llama_family();
const ModelFamily& gpt2_family();
const ModelFamily& gemma3_family();
const ModelFamily& qwen3_moe_family();
const ModelFamily& mixtral_family();

/// A row of the table of families.
struct ModelType {
  std::string_view name;     ///< Hugging Face's `model_type`.
  const char* architecture;  ///< The class in transformers.
  const ModelFamily& (*family)();
};

/// The row for a config.json. Throws if weft has none.
const ModelType& model_type_of(const JsonField& config);

}  // namespace weft::detail
