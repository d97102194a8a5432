#include "weft/cli/tokenizer.h"

#include <algorithm>
#include <filesystem>

#include "weft/cli/token_cache.h"
#include "weft/models/config_json.h"
#include "weft/models/source_files.h"
#include "weft/runtime/error.h"
#include "weft/train/io/checksum.h"
#include "weft/train/io/json.h"

namespace weft::cli {

using namespace detail;

namespace {

constexpr int kOtherTokenizerStatus = 3;

/// The files that decide a text's ids. They are the same in a model's folder, its checkpoints and its exports.
StringMap tokenizer_files(const StringMap& files) {
  StringMap kept;
  for (const auto& [name, contents] : files) {
    const bool never_read = name == "generation_config.json" || name.ends_with(".py");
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
ScriptOutcome run_with_tokenizer(const LlamaSource& source, const std::string& model, const std::string& scratch,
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
bool has_the_same_files(const TokenFile& file, const StringMap& files, std::map<std::string, int64_t>& hashes) {
  return std::ranges::all_of(record_of(file)["files"].members(), [&](const auto& member) {
    const auto& [name, hash] = member;
    if (!hash || !files.contains(name)) return !hash && !files.contains(name);
    if (!hashes.contains(name)) hashes[name] = recorded_hash(files.at(name));
    return hashes[name] == hash.integer(0, INT64_MAX);
  });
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

}  // namespace

JsonField record_of(const TokenFile& file) {
  return JsonField::parse(file.record, "the header of " + file.file.path());
}

void adopt_tokenizer(LlamaSource& source, const std::string& model, const std::string& path) {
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
    source.config = parse_llama_config(config, model);
  }
  for (const char* key : {"bos_token_id", "eos_token_id"})
    set_special_id(source.files, key, decided[key] ? std::optional(decided[key].integer(0, INT32_MAX)) : std::nullopt);
  saved.erase(kConfigFile);
  for (auto& [name, contents] : saved) source.files[name] = std::move(contents);
}

std::vector<std::string> tokenize(const LlamaSource& source, const std::string& model,
                                  const std::vector<std::string>& inputs, const std::string& field) {
  const bool bytes = source.reads_bytes();
  const std::string tokenizer = bytes ? "bytes" : state_of_tokenizer(source.files);
  std::string name = fmt::format("{}{}\n", tokenizer, field);
  for (const std::string& path : inputs)
    name += resolved_path(path) + "\n" + std::filesystem::path(path).extension().string();

  const std::string others = inputs.size() > 1 ? fmt::format(" and {} more", inputs.size() - 1) : "";
  const auto make = [&](const std::string& folder) {
    fmt::print(stderr, "{} {}{} into {}\n", bytes ? "Reading the text of" : "Tokenising", inputs[0], others, folder);
    // Messages about the tokens show this name.
    const std::string stem = std::filesystem::path(resolved_path(inputs[0])).filename().string().substr(0, 200);
    std::vector<std::string> arguments{"--field=" + field, "--out", fmt::format("{}/{}.bin", folder, stem)};
    std::ranges::transform(inputs, std::back_inserter(arguments), as_argument);
    if (bytes) arguments.emplace_back("--bytes");
    const ScriptOutcome outcome =
        bytes ? run_weft_tokenize(arguments) : run_with_tokenizer(source, model, folder, arguments);
    check(outcome.status == 0, "{}", outcome.error);
  };
  const std::string folder = cached_folder(name, [&] { return state_of_files(inputs); }, make);

  std::vector<std::string> shards;
  for (const std::string& file : list_folder(folder)) {
    if (file.ends_with(".bin")) shards.push_back(fmt::format("{}/{}", folder, file));
  }
  std::ranges::sort(shards);
  return shards;
}

void check_made_by_tokenizer(const LlamaSource& source, const std::string& model, const std::vector<TokenFile>& files) {
  std::map<std::string, int64_t> hashes;
  std::map<std::string, const TokenFile*> doubtful;  // Shards that were made together have one record.
  for (const TokenFile& file : files) {
    if (!has_the_same_files(file, source.files, hashes)) doubtful.emplace(file.record, &file);
  }
  if (doubtful.empty()) return;

  // Other files may hold the same tokenizer: saved again, say, or with another chat template.
  std::string name = state_of_tokenizer(source.files);
  std::vector<std::string> arguments{"--check"};
  for (const auto& [record, file] : doubtful) {
    name += record;
    arguments.push_back(as_argument(file->file.path()));
  }
  const auto compare = [&](const std::string& folder) {
    const ScriptOutcome outcome = run_with_tokenizer(source, model, folder, arguments);
    check(outcome.status != kOtherTokenizerStatus,
          "{} Its ids mean other text to {}. Give weft train the text itself, or make the file again with the model's "
          "tokenizer.",
          outcome.error, model);
    const TokenFile& first = *doubtful.begin()->second;
    check(
        outcome.status == 0,
        "{} was made with the tokenizer \"{}\", whose files differ from those of {}, and comparing the two failed: {}",
        first.file.path(), record_of(first)["name"].string(), model, outcome.error);
  };
  cached_folder(name, [] { return std::string(); }, compare);
}

}  // namespace weft::cli
