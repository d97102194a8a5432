#pragma once

#include "weft/models/adapter.h"

namespace weft::detail {

/// A linear layer as transformers has it, which is the unit that PEFT adapts.
struct PeftModule {
  /// One of weft's layers.
  struct Part {
    std::string a_name() const { return path + '.' + Linear::kLoraA; }
    std::string b_name() const { return path + '.' + Linear::kLoraB; }

    std::string path;
    Range rows;  ///< Of the module's outputs.
  };

  int64_t out() const { return parts.back().rows.end; }
  /// A tied parameter goes by its first name.
  std::string a_name() const { return parts.front().a_name(); }
  /// Its adapter's parameters in weft.
  std::vector<TensorSpec> tensors(int64_t rank) const;

  std::string name;
  int64_t in = 0;
  bool transposed = false;  ///< Whether transformers keeps its weight as [in, out].
  std::vector<Part> parts;
};

/// All of them, in the model's order. A router of experts is not one.
std::vector<PeftModule> peft_modules(const ModelConfig& config);
/// Those that `adapter` names. Throws if the model lacks one.
std::vector<PeftModule> peft_modules(const ModelConfig& config, const AdapterConfig& adapter);

}  // namespace weft::detail
