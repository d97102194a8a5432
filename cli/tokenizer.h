#pragma once

#include <string>
#include <vector>

#include "weft/models/hugging_face.h"
#include "weft/train/data/token_file.h"
#include "weft/train/io/json.h"

/// The tokenizer among a model's files. weft never reads one itself: weft-tokenize does, through transformers.
/// `model` is what messages call the model.
namespace weft::cli {

using namespace detail;

/// What a file from weft-tokenize says of its tokenizer.
JsonField record_of(const TokenFile& file);

/// Gives a model that has no tokenizer the one at `path`, with its special ids. Fresh weights grow to its vocabulary.
void adopt_tokenizer(LlamaSource& source, const std::string& model, const std::string& path);

/// Token files of the text in `inputs`: by the model's tokenizer, or as bytes if it reads those.
std::vector<std::string> tokenize(const LlamaSource& source, const std::string& model,
                                  const std::vector<std::string>& inputs, const std::string& field);

/// Throws unless the model's tokenizer made these files, each of which has a record.
void check_made_by_tokenizer(const LlamaSource& source, const std::string& model, const std::vector<TokenFile>& files);

}  // namespace weft::cli
