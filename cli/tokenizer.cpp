#include "weft/cli/tokenizer.h"

#include <algorithm>
#include <filesystem>
#include <set>
#include <sstream>

#include "weft/cli/token_cache.h"
#include "weft/models/byte_tokenizer.h"
#include "weft/models/config_json.h"
#include "weft/models/source_files.h"
#include "weft/runtime/error.h"
#include "weft/train/io/checksum.h"
#include "weft/train/io/json.h"

namespace weft::cli {

using namespace detail;

namespace {

constexpr int kOtherTokenizerStatus = 3, kNoTokenizerStatus = 4;

/// The files that decide a text's ids. They are the same in a model's folder, its checkpoints and its exports.
StringMap tokenizer_files(const StringMap& files) {
  StringMap kept;
  for (const auto& [name, contents] : files) {
    const bool never_read = name == kGenerationFile || name.ends_with(".py");
    if (affects_loading(name) && is_plain_name(name) && !never_read) kept[name] = contents;
  }
  if (kept.contains(kConfigFile))
    kept[kConfigFile] =
        with_only_keys(kept[kConfigFile], {"model_type", "model_name", "tokenizer_class", "eos_token_id"});
  return kept;
}

std::string state_of_tokenizer(const StringMap& files) {
  std::string state;
  for (const auto& [name, contents] : tokenizer_files(files))
    state += fmt::format("{} {}\n", name, Checksum().add(contents).hex());
  return state;
}

/// The script gets a copy of exactly the files that `state_of_tokenizer` covers, wherever they came from.
ScriptOutcome run_with_tokenizer(const ModelSource& source, const std::string& model, const std::string& scratch,
                                 std::vector<std::string> arguments) {
  const std::string copy = scratch + "/tokenizer";
  make_folder(copy);
  for (const auto& [name, contents] : tokenizer_files(source.files))
    write_file(fmt::format("{}/{}", copy, name), contents);
  arguments.insert(arguments.begin(), {"--tokenizer", copy});
  ScriptOutcome outcome = run_weft_tokenize(std::move(arguments));
  remove_path(copy);
  for (size_t at = 0; (at = outcome.error.find(copy, at)) != std::string::npos; at += model.size())
    outcome.error.replace(at, copy.size(), model);
  return outcome;
}

/// A path that no program takes for an option.
std::string as_argument(const std::string& path) { return path.starts_with('-') ? "./" + path : path; }

/// The same as `file_hash` in scripts/weft_tokenize/tokenizer.py.
int64_t recorded_hash(std::string_view contents) {
  constexpr int64_t kPrime = (int64_t{1} << 53) - 111;
  int64_t hash = 0;
  for (const unsigned char byte : contents) hash = (hash * 256 + byte) % kPrime;
  return hash;
}

/// Whether the tokenizer that made a token file had these very files, and no others.
bool has_the_same_files(const TokenRecord& record, const StringMap& files, std::map<std::string, int64_t>& hashes) {
  return std::ranges::all_of(record["files"].members(), [&](const auto& member) {
    const auto& [name, hash] = member;
    if (!hash || !files.contains(name)) return !hash && !files.contains(name);
    if (!hashes.contains(name)) hashes[name] = recorded_hash(files.at(name));
    return hashes[name] == hash.integer(0, INT64_MAX);
  });
}

/// As much of a token file as `weft-tokenize --check` reads. docs/data.md has the layout.
std::string header_with(const TokenRecord& record) {
  return std::string(256, '\0') + std::string("WEFT\1\0\0\0", 8) + record.json;
}

/// What transformers reads when it is given `path` as a tokenizer.
StringMap files_of_tokenizer(const std::string& path) {
  check(is_file(path) || is_folder(path),
        "--tokenizer {} is no folder or file. One on the Hugging Face Hub must be downloaded first: hf download NAME "
        "--local-dir FOLDER.",
        path);
  StringMap files;
  add_files_for_loading(is_file(path) ? std::filesystem::absolute(path).parent_path().string() : path, true, files);
  return files;
}

/// Throws, with the `remedy`, unless the tokenizer among the source's files is that of all the records.
void check_records(const ModelSource& source, const std::string& model, const std::vector<TokenRecord>& records,
                   const std::string& remedy) {
  std::map<std::string, int64_t> hashes;
  std::set<std::string> seen;  // Shards that were made together have one record.
  std::vector<TokenRecord> doubtful;
  std::string name = state_of_tokenizer(source.files);
  for (const TokenRecord& record : records) {
    if (!seen.insert(record.json).second || has_the_same_files(record, source.files, hashes)) continue;
    doubtful.push_back(record);
    name += record.json;
  }
  if (doubtful.empty()) return;

  // Other files may hold the same tokenizer: saved again, say, or with another chat template.
  const auto compare = [&](const std::string& folder) {
    std::vector<std::string> arguments{"--check"};
    for (const TokenRecord& record : doubtful)
      write_file(arguments.emplace_back(fmt::format("{}/{}.bin", folder, arguments.size())), header_with(record));
    const ScriptOutcome outcome = run_with_tokenizer(source, model, folder, arguments);
    size_t blamed = 0;
    for (size_t index = 0; index < doubtful.size(); ++index) {
      if (outcome.error.find(arguments[index + 1]) != std::string::npos) blamed = index;
    }
    const TokenRecord& record = doubtful[blamed];
    check(outcome.status != kOtherTokenizerStatus, "{} was made with \"{}\", another tokenizer. {}", record.holder,
          record["name"].string(), remedy);
    check(
        outcome.status == 0,
        "{} was made with the tokenizer \"{}\", whose files differ from those of {}, and comparing the two failed: {}",
        record.holder, record["name"].string(), model, outcome.error);
  };
  cached_folder(name, [] { return std::string(); }, compare);
}

}  // namespace

std::optional<TokenRecord> trained_record(const ModelSource& source, const std::string& model) {
  if (!source.weights || source.has_tokenizer()) return std::nullopt;
  const JsonField tokens = JsonField::parse(source.files.at(kConfigFile), model)[kTrainedTokensKey];
  if (!tokens) return std::nullopt;
  return TokenRecord{"the data that trained " + model, tokens["record"].string()};
}

void adopt_tokenizer(ModelSource& source, const std::string& model, const std::string& path) {
  const auto state = [&] {
    return state_of_tokenizer(files_of_tokenizer(path)) + (is_file(path) ? state_of_files({path}) : "");
  };
  const auto save = [&](const std::string& folder) {
    const ScriptOutcome outcome = run_weft_tokenize(
        {"--tokenizer", as_argument(path), "--save-for", source.config.family, "--out", folder + "/saved"});
    check(outcome.status == 0, "{}", outcome.error);
    for (const std::string& name : list_folder(folder + "/saved"))
      rename_path(fmt::format("{}/saved/{}", folder, name), fmt::format("{}/{}", folder, name));
    remove_path(folder + "/saved");
  };
  const auto is_the_models = [&](const StringMap& files) {
    const auto own = source.files.find("tokenizer.json");
    const auto given = files.find("tokenizer.json");
    return own != source.files.end() && given != files.end() && own->second == given->second;
  };
  if (is_folder(path) && is_the_models(files_of_tokenizer(path))) return;
  if (source.weights && !source.has_tokenizer() && config_flag(source.files.at(kConfigFile), kReadsBytesKey)) {
    check(has_byte_tokenizer(files_of_tokenizer(path)),
          "{} was trained on bytes, and the ids of --tokenizer {} mean other text to it. Leave the option out, or give "
          "the model's config.json for fresh weights.",
          model, path);
    return;
  }
  const std::optional<TokenRecord> trained = trained_record(source, model);
  StringMap saved;
  add_source_files(cached_folder(fmt::format("{} for {}", resolved_path(path), source.config.family), state, save), {},
                   saved);
  if (is_the_models(saved)) return;
  check(!source.has_tokenizer(),
        "{} was trained with a tokenizer of its own, and --tokenizer {} is another. Leave the option out, or give the "
        "model's config.json for fresh weights.",
        model, path);

  const JsonField decided = JsonField::parse(saved.at(kConfigFile), path);
  std::string& config = source.files.at(kConfigFile);
  if (const int64_t size = decided["vocab_size"].integer(1, INT32_MAX); size > source.config.vocab_size) {
    check(!source.weights, "--tokenizer {} has {} tokens, but the weights of {} have a vocabulary of {}.", path, size,
          model, source.config.vocab_size);
    config = with_config_number(config, "vocab_size", size);
    source.config = ModelConfig::parse(config, model);
  }
  for (const char* key : {"bos_token_id", "eos_token_id"})
    set_special_id(source.files, key, decided[key] ? std::optional(decided[key].integer(0, INT32_MAX)) : std::nullopt);
  saved.erase(kConfigFile);
  for (auto& [name, contents] : saved) source.files[name] = std::move(contents);
  if (trained) check_records(source, path, {*trained}, fmt::format("Give --tokenizer that one, and not {}.", path));
}

void refuse_text(const std::string& path, const std::string& model) {
  fail(
      "{} is text, but {} has no tokenizer and was not trained on bytes. Name the tokenizer that it was trained with: "
      "--tokenizer FOLDER.",
      path, model);
}

std::vector<std::string> tokenize(const ModelSource& source, const std::string& model,
                                  const std::vector<std::string>& inputs, const TrainOptions& options) {
  const bool bytes = source.reads_bytes(), uses_tokenizer = !bytes && source.has_tokenizer();
  const bool trains_on_all = options.train_on == "all";
  const std::string tokenizer = bytes ? "bytes" : state_of_tokenizer(source.files);
  std::string name = fmt::format("{}{}\n{}", tokenizer, options.field, trains_on_all ? "train on all\n" : "");
  for (const std::string& path : inputs)
    name += resolved_path(path) + "\n" + std::filesystem::path(path).extension().string();

  const std::string others = inputs.size() > 1 ? fmt::format(" and {} more", inputs.size() - 1) : "";
  const auto make = [&](const std::string& folder) {
    fmt::print(stderr, "{} {}{} into {}\n", uses_tokenizer ? "Tokenising" : "Reading", inputs[0], others, folder);
    // Messages about the tokens show this name.
    const std::string stem = std::filesystem::path(resolved_path(inputs[0])).filename().string().substr(0, 200);
    std::vector<std::string> arguments{"--field=" + options.field, "--no-sample", "--out",
                                       fmt::format("{}/{}.bin", folder, stem)};
    std::ranges::transform(inputs, std::back_inserter(arguments), as_argument);
    if (bytes) arguments.emplace_back("--bytes");
    if (trains_on_all) arguments.emplace_back("--train-on=all");
    const ScriptOutcome outcome =
        uses_tokenizer ? run_with_tokenizer(source, model, folder, arguments) : run_weft_tokenize(arguments);
    if (outcome.status == kNoTokenizerStatus) refuse_text(inputs[0], model);
    check(outcome.status == 0, "{}", outcome.error);
    std::istringstream said(outcome.error);
    for (std::string line; std::getline(said, line);) {
      if (line.starts_with("note: ")) fmt::print(stderr, "{}\n", line);
    }
  };
  const std::string folder = cached_folder(name, [&] { return state_of_files(inputs); }, make);

  std::vector<std::string> shards;
  for (const std::string& file : list_folder(folder)) {
    if (file.ends_with(".bin")) shards.push_back(fmt::format("{}/{}", folder, file));
  }
  std::ranges::sort(shards);
  return shards;
}

void check_made_by_tokenizer(const ModelSource& source, const std::string& model,
                             const std::vector<TokenRecord>& records) {
  check_records(source, model, records,
                fmt::format("Its ids mean other text to {}. Give weft train the text itself, or make the file again "
                            "with the model's tokenizer.",
                            model));
}

}  // namespace weft::cli
