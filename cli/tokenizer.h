#pragma once

#include <optional>
#include <string>
#include <vector>

#include "weft/models/hugging_face.h"
#include "weft/train/io/json.h"

/// The tokenizer among a model's files. weft never reads one itself: weft-tokenize does, through transformers.
/// `model` is what messages call the model.
namespace weft::cli {

using namespace detail;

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

/// Token files of the text in `inputs`: by the model's tokenizer, or as bytes if it reads those.
std::vector<std::string> tokenize(const ModelSource& source, const std::string& model,
                                  const std::vector<std::string>& inputs, const std::string& field);

/// Throws unless the model's tokenizer made the files with these records.
void check_made_by_tokenizer(const ModelSource& source, const std::string& model,
                             const std::vector<TokenRecord>& records);

}  // namespace weft::cli
