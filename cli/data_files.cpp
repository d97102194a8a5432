#include "weft/cli/data_files.h"

#include <algorithm>
#include <filesystem>
#include <utility>

#include "weft/cli/options/data_names.h"
#include "weft/models/config_json.h"
#include "weft/models/source_files.h"
#include "weft/runtime/error.h"
#include "weft/train/io/json.h"

namespace weft::cli {

using namespace detail;

std::vector<std::string> files_of_the_run(const TrainOptions& options) {
  std::vector<std::string> paths{options.out, options.export_folder, options.metrics, options.trace,
                                 options.tensorboard};
  std::ranges::copy(options.config, std::back_inserter(paths));
  for (const auto& sets : {training_sets(options.data), validation_sets(options.validation)}) {
    for (const FileSet& set : sets) std::ranges::copy(set.files, std::back_inserter(paths));
  }
  return paths;
}

DataFiles::DataFiles(const TrainOptions& options, ModelSource& source)
    : options_(options),
      source_(source),
      model_(options.model_checkpoint.empty() ? options.model : options.model_checkpoint) {
  if (!source.weights && is_file(options.model)) {
    const std::filesystem::path config = std::filesystem::absolute(options.model);
    add_files_for_loading(config.parent_path(), /*with_tokenizer=*/false, source.files);
    if (config.filename() == kConfigFile) config_folder_ = config.parent_path();
  }
  // A checkpoint carries the run's tokenizer, so the original may have gone.
  const bool is_carried = !options.model_checkpoint.empty() && source.has_tokenizer() && !is_file(options.tokenizer) &&
                          !is_folder(options.tokenizer);
  if (!options.tokenizer.empty() && !is_carried) adopt_tokenizer(source, model_, options.tokenizer);
  first_record_ = trained_record(source, model_);
  // A run that resumes no longer needs the adapter that it began with, so that may have gone.
  if (is_folder(options.adapter) && options.model_checkpoint.empty()) {
    StringMap brought;
    add_files_for_loading(options.adapter, /*with_tokenizer=*/true, brought);
    for (const auto& [name, contents] : brought) {
      if (is_chat_file(name)) source.files[name] = contents;
    }
  }
  if (!options.chat_template.empty()) adopt_chat_template();
}

void DataFiles::adopt_chat_template() {
  constexpr int64_t kMostTemplateBytes = 1 << 20;
  const std::string& path = options_.chat_template;
  check(source_.has_tokenizer(), "--chat-template needs a tokenizer, and {} has none; give --tokenizer too.", model_);
  // A checkpoint carries the run's template, so the original may have gone.
  if (!options_.model_checkpoint.empty() && options_.inherited.contains("chat-template") && !is_file(path)) return;
  std::string text = read_file(path, kMostTemplateBytes);
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  source_.files[kChatTemplateFile] = std::move(text);
}

TokenStream DataFiles::open(const std::vector<std::string>& paths) {
  TokenStreamOptions options{.vocab_size = source_.config.vocab_size};
  if (options_.token_bits) options.headerless = TokenType{*options_.token_bits / 8};
  std::vector<DataKind> kinds;
  std::vector<TokenRecord> recorded;
  for (const std::string& path : paths) {
    if (kinds.emplace_back(data_kind(path, options.headerless)) != DataKind::tokens) continue;
    const TokenFile file = open_token_file(path, options.headerless);
    if (file.is_text) {
      check(source_.reads_bytes(), "{} holds the bytes of text, which {} doesn't read; give the text itself.", path,
            model_);
      continue;
    }
    // Fresh weights learn the tokens of the tokenizer beside their config.json, unless they learn bytes.
    if (const std::string folder = std::exchange(config_folder_, ""); !folder.empty() && !source_.has_tokenizer())
      add_files_for_loading(folder, /*with_tokenizer=*/true, source_.files);
    if (!file.record.empty()) recorded.push_back({file.file.path(), file.record});
  }
  check_tokenizers(recorded);

  const bool bytes = source_.reads_bytes();
  const auto is_ready = [&](size_t i) { return kinds[i] == DataKind::tokens || (bytes && kinds[i] == DataKind::text); };
  std::vector<std::string> files;
  for (size_t next = 0; next < paths.size();) {
    if (is_ready(next)) {
      files.push_back(paths[next++]);
      continue;
    }
    if (kinds[next] == DataKind::text && !source_.has_tokenizer()) refuse_text(paths[next], model_);
    // Python takes seconds to start, so neighbours are tokenised together.
    std::vector<std::string> inputs;
    while (next < paths.size() && !is_ready(next)) inputs.push_back(paths[next++]);
    std::ranges::copy(tokenize(source_, model_, inputs, options_), std::back_inserter(files));
  }
  if (files != paths)
    options.name = paths.size() == 1 ? paths[0] : fmt::format("{} and {} more", paths[0], paths.size() - 1);
  return {files, options};
}

void DataFiles::check_tokenizers(const std::vector<TokenRecord>& records) {
  if (source_.has_tokenizer()) return check_made_by_tokenizer(source_, model_, records);
  for (const TokenRecord& record : records) {
    const std::string name = record["name"].string();
    check(!source_.weights || !config_flag(source_.files.at(kConfigFile), kReadsBytesKey),
          "{} was made with the tokenizer \"{}\", but {} was trained on bytes; give the text itself.", record.holder,
          name, model_);
    if (!first_record_) first_record_ = record;
    const TokenRecord& first = *first_record_;
    check(first["vocabulary"].string() == record["vocabulary"].string(),
          R"({} was made with the tokenizer "{}", and {} with another, "{}"; make all the files with one.)",
          first.holder, first["name"].string(), record.holder, name);
  }
}

void DataFiles::note_tokens(bool are_bytes) {
  std::string& config = source_.files.at(kConfigFile);
  config = with_config_flag(config, kReadsBytesKey, are_bytes);
  StringMap tokens;
  if (first_record_ && !source_.has_tokenizer()) tokens["record"] = first_record_->json;
  config = with_config_map(config, kTrainedTokensKey, tokens);
  if (source_.weights || source_.has_tokenizer() || !(are_bytes || first_record_)) return;
  // The ids that a preset or a config.json comes with belong to some other tokenizer.
  for (const std::string role : {"bos", "eos"}) {
    std::optional<int64_t> id;
    if (first_record_ && (*first_record_)[role]) id = (*first_record_)[role].integer(0, INT32_MAX);
    set_special_id(source_.files, role + "_token_id", id);
  }
}

std::vector<std::string> DataFiles::finish(const TokenStream* data) {
  std::vector<std::string> notices;
  const bool exports = !options_.export_folder.empty(), keeps_files = exports || !options_.out.empty();
  if (const std::optional<std::string>& reason = source_.config.export_problem) {
    check(!exports, "--export would write a folder that can't be loaded: {}. Or train without --export.", *reason);
    notices.push_back(fmt::format("An export of this model won't load: {}.", *reason));
  }
  check(!source_.config.learns_positions || options_.seq <= source_.config.max_positions,
        "--seq {0} is beyond the {1} positions that {2} has embeddings for; give --seq {1} or less.", options_.seq,
        source_.config.max_positions, model_);
  if (const auto& notice = source_.config.training_notice; notice && options_.trains()) notices.push_back(*notice);
  if (const std::vector<std::string>& names = source_.left_out; keeps_files && !names.empty()) {
    notices.push_back(fmt::format("Checkpoints and exports leave out {}{} of {}: too large, too many or unreadable.",
                                  names.back(), names.size() > 1 ? fmt::format(" and {} more", names.size() - 1) : "",
                                  options_.model));
  }
  if (data == nullptr) return notices;

  note_tokens(data->is_text());
  if (exports && !data->is_text() && !source_.has_tokenizer())
    notices.emplace_back("The export will have no tokenizer, unless --tokenizer names one.");
  std::string& config = source_.files.at(kConfigFile);
  if (const int64_t positions = source_.config.max_positions; options_.seq > positions && options_.trains()) {
    // The config is written out in full first, since a setting of RoPE may default to this key.
    config = source_.config.to_json(DType::f32, config);
    config = with_config_number(config, "max_position_embeddings", options_.seq);
    notices.push_back(
        fmt::format("--seq {0} is beyond the model's max_position_embeddings of {1}; an export will say {0}.",
                    options_.seq, positions));
  }
  return notices;
}

}  // namespace weft::cli
