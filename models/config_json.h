#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "weft/dtensor/ops/activation.h"
#include "weft/train/io/json.h"

namespace weft::detail {

/// Keys of weft's own in a config.json, true where present.
inline constexpr const char* kExportedKey = "weft_export";         ///< weft wrote the folder, so it may replace it.
inline constexpr const char* kReadsBytesKey = "weft_reads_bytes";  ///< The model was trained on the bytes of text.
/// In a model that has no tokenizer: under "record", what the token files that it was trained on say of theirs.
inline constexpr const char* kTrainedTokensKey = "weft_tokens";
/// The checksums, by name, of the files that an export wrote beside its weights.
inline constexpr const char* kExportedFilesKey = "weft_files";

inline constexpr int64_t kMaxLayers = 4096, kMaxHeads = 4096, kMaxWidth = 1 << 20, kMaxVocabulary = 1 << 26;
inline constexpr int64_t kMaxExperts = 4096;

/// The weight of the experts' balancing loss.
inline constexpr const char* kBalanceWeightKey = "router_aux_loss_coef";
inline constexpr double kMostBalanceWeight = 1e6;

/// The value of a key, or `absent` if it is missing or null. A size is at least 1, and is needed if `absent` is 0.
int64_t size_or(const JsonField& field, int64_t absent, int64_t most);
float number_or(const JsonField& field, float absent, double most);
bool flag_or(const JsonField& field, bool absent);
/// The form of GELU that transformers means by a name. It is the approximation by tanh if the key is absent.
Gelu parse_gelu(const JsonField& field);
/// 1e-5F as 1e-5, rather than 9.999999747e-6.
double as_written(float value);
/// Throws unless the text is a JSON object.
nlohmann::json parse_for_editing(std::string_view text);

/// Reads and writes a flag in the text of a config.json.
bool config_flag(std::string_view text, const char* key);
std::string with_config_flag(std::string_view text, const char* key, bool value);
/// A config.json with only these of the keys.
std::string with_only_keys(std::string_view text, std::initializer_list<const char*> keys);
/// Sets the key to a number, or to null.
std::string with_config_number(std::string_view text, const char* key, std::optional<int64_t> value);
/// The numbers under a key that may have one or a list, as "eos_token_id" does.
std::vector<int64_t> config_numbers(std::string_view text, const char* key);
std::string with_config_numbers(std::string_view text, const char* key, const std::vector<int64_t>& values);
/// Empty unless the key's value is a string.
std::string config_text(std::string_view text, const char* key);
/// Sets the key to an object, or removes it if there are no `members`.
std::string with_config_map(std::string_view text, const char* key, const std::map<std::string, std::string>& members);

}  // namespace weft::detail
