#pragma once

#include "weft/models/peft_module.h"

// PEFT's adapter_config.json.

namespace weft::detail {

inline constexpr int64_t kMostLoraRank = 1 << 16;

struct PeftSettings {
  LoraOptions lora;
  double dropout = 0;
};

/// Reads the file as PEFT does, and refuses by name any setting that weft doesn't implement. `source` is what errors
/// call it, and `modules` are those that have weights beside it, which its `target_modules` must cover.
PeftSettings parse_peft_config(std::string_view text, const std::string& source,
                               const std::vector<std::string>& modules);

std::string peft_config_json(const ModelConfig& config, const AdapterConfig& adapter, const std::string& base_model);

}  // namespace weft::detail
