#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "weft/models/llama_config.h"
#include "weft/runtime/dtype.h"

namespace weft::detail {

/// Keys of weft's own in a config.json, true where present.
inline constexpr const char* kExportedKey = "weft_export";         ///< weft wrote the folder, so it may replace it.
inline constexpr const char* kReadsBytesKey = "weft_reads_bytes";  ///< The model was trained on the bytes of text.
/// In a model that has no tokenizer: under "record", what the token files that it was trained on say of theirs.
inline constexpr const char* kTrainedTokensKey = "weft_tokens";
/// The checksums, by name, of the files that an export wrote beside its weights.
inline constexpr const char* kExportedFilesKey = "weft_files";

/// Reads a Hugging Face config.json, old or new, as transformers does. A setting that would change the result and that
/// weft doesn't implement is refused by name. `source` is what errors call the file.
LlamaConfig parse_llama_config(std::string_view text, const std::string& source);

/// A config.json that old and new releases of transformers read as `config`, with weights in `dtype`. Keys of
/// `original` that weft has no use for, such as the special tokens, are kept.
std::string llama_config_json(const LlamaConfig& config, DType dtype, std::string_view original = "{}");

/// Why transformers 5 would refuse to load such a model, with the way out, or nothing if it loads.
std::optional<std::string> why_transformers_refuses(const LlamaConfig& config);
/// The config's `max_position_embeddings`, or its family's default.
int64_t max_positions(std::string_view text);

/// Reads and writes such a key in the text of a config.json.
bool config_flag(std::string_view text, const char* key);
std::string with_config_flag(std::string_view text, const char* key, bool value);
/// A config.json with only these of the keys.
std::string with_only_keys(std::string_view text, std::initializer_list<const char*> keys);
/// Sets the key to a number, or to null.
std::string with_config_number(std::string_view text, const char* key, std::optional<int64_t> value);
/// Sets the key to an object, or removes it if there are no `members`.
std::string with_config_map(std::string_view text, const char* key, const std::map<std::string, std::string>& members);

}  // namespace weft::detail
