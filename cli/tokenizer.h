#pragma once

#include <optional>
#include <string>
#include <vector>

#include "weft/cli/train_options.h"
#include "weft/models/hugging_face.h"
#include "weft/train/io/json.h"

/// The tokenizer among a model's files. weft never reads one itself: weft-tokenize does, through transformers.
/// `model` is what messages call the model.
namespace weft::cli {

using namespace detail;

/// transformers prefers it to a template in tokenizer_config.json.
inline constexpr const char* kChatTemplateFile = "chat_template.jinja";
inline constexpr const char* kGenerationFile = "generation_config.json";
/// Training on conversations may change these files, so they go with an adapter, which has no others of its base.
inline bool is_chat_file(std::string_view name) { return name == kChatTemplateFile || name == kGenerationFile; }

/// What a file from weft-tokenize says of its tokenizer.
struct TokenRecord {
  std::string holder;  ///< What messages call the file.
  std::string json;

  JsonField operator[](const std::string& key) const { return JsonField::parse(json, "the header of " + holder)[key]; }
};

/// The record of the files that the weights were trained on, if they have no tokenizer and those files named one.
std::optional<TokenRecord> trained_record(const ModelSource& source, const std::string& model);

/// Gives a model that has no tokenizer the one at `path`, with its special ids. Fresh weights grow to its vocabulary.
/// Throws if the weights are known to have learnt other tokens.
void adopt_tokenizer(ModelSource& source, const std::string& model, const std::string& path);

/// The error for text that the model has no way to read.
[[noreturn]] void refuse_text(const std::string& path, const std::string& model);

/// Token files of the text or examples in `inputs`: by the model's tokenizer, or as bytes if it reads those. Examples
/// that are ids already need neither.
std::vector<std::string> tokenize(const ModelSource& source, const std::string& model,
                                  const std::vector<std::string>& inputs, const TrainOptions& options);

/// Throws unless the model's tokenizer made the files with these records.
void check_made_by_tokenizer(const ModelSource& source, const std::string& model,
                             const std::vector<TokenRecord>& records);

}  // namespace weft::cli
