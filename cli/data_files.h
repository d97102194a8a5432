#pragma once

#include <optional>
#include <string>
#include <vector>

#include "weft/cli/tokenizer.h"
#include "weft/cli/train_options.h"
#include "weft/models/hugging_face.h"
#include "weft/train/data/token_stream.h"

namespace weft::cli {

using namespace detail;

/// Its data, options and outputs, which are no part of the model even if they lie in its folder.
std::vector<std::string> files_of_the_run(const TrainOptions& options);

/// Opens a run's data as the tokens that its model reads, and keeps the model's files true to that data, so that
/// checkpoints and exports carry the right tokenizer and special ids.
class DataFiles {
 public:
  /// Gives `source` the --chat-template, and the --tokenizer, which may enlarge its vocabulary.
  DataFiles(const TrainOptions& options, ModelSource& source);

  /// Whatever needs it is tokenised first, or found in the cache. Files made with another tokenizer are refused.
  TokenStream open(const std::vector<std::string>& paths);

  /// Call it once all the data is open, with some of the training data if there is any. Returns what the user should
  /// be told about an export, or throws if --export would write a folder that transformers refuses.
  std::vector<std::string> finish(const TokenStream* data);

 private:
  void adopt_chat_template();
  void check_tokenizers(const std::vector<TokenRecord>& records);
  void note_tokens(bool are_bytes);

  const TrainOptions& options_;
  ModelSource& source_;
  std::string model_;                        ///< What messages call the source.
  std::string config_folder_;                ///< Where a --model that is a config.json lies.
  std::optional<TokenRecord> first_record_;  ///< That of the weights' earlier data, or of the first file with one.
};

}  // namespace weft::cli
