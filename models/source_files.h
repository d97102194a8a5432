#pragma once

#include <optional>
#include <string>
#include <vector>

#include "weft/train/io/safetensors.h"

/// The files of a Hugging Face folder other than its weights. They go into checkpoints and exports.
namespace weft::detail {

/// Adds all of them to `files`, by path in the folder, but for hidden ones, subfolders that hold weights, and the
/// paths in `others`. Returns the names of those that were too large or too many to hold, or unreadable.
std::vector<std::string> add_source_files(const std::string& folder, const std::vector<std::string>& others,
                                          StringMap& files);
/// Adds only what transformers reads, from a folder that may be a whole project: the code that `auto_map` names, and
/// on request the tokenizer and the settings for generation.
void add_files_for_loading(const std::string& folder, bool with_tokenizer, StringMap& files);

/// Whether transformers may read a file of this name when it loads the model or its tokenizer.
bool affects_loading(std::string_view name);
/// Whether a tokenizer's vocabulary is among the files.
bool has_vocabulary(const StringMap& files);

/// Sets a key such as "eos_token_id" in config.json, and in generation_config.json if there is one.
void set_special_id(StringMap& files, const std::string& key, std::optional<int64_t> id);

/// Throws if the folder holds a PEFT adapter, which transformers would apply to any weights beside it.
void refuse_adapter_in(const std::string& folder);

}  // namespace weft::detail
