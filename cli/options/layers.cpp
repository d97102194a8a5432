#include "weft/cli/options/layers.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <filesystem>
#include <set>

#include "weft/cli/commands.h"
#include "weft/cli/model_source.h"
#include "weft/cli/options/data_names.h"
#include "weft/cli/options/declare.h"
#include "weft/cli/options/suggest.h"
#include "weft/cli/run/run_file.h"

namespace weft::cli {

using namespace detail;

namespace {

/// These say how to begin or watch one sitting, so a resume doesn't repeat them.
const std::set<std::string> kNeverSaved{"config",    "unset", "out",     "no-save",
                                        "overwrite", "trace", "profile", "trace-steps"};
/// Errors name these as the way out, and dropping them would be none.
const std::set<std::string> kNeededByEveryRun{"model",  "data", "steps", "epochs",      "lr",
                                              "warmup", "seq",  "seed",  "resume-from", "skip-batches"};
/// Giving the first of a pair cancels the second in the layers below.
constexpr std::pair<const char*, const char*> kCancellations[] = {
    {"epochs", "steps"}, {"no-save", "out"}, {"out", "no-save"}};

template <class... Args>
void check_usage(bool holds, fmt::format_string<const Args&...> message, const Args&... args) {
  if (!holds) throw Exit(kBadUsage, fmt::format(message, args...));
}

bool takes_a_path(const CLI::Option& option) {
  return option.get_type_name() == "FILE" || option.get_type_name() == "DIR" || option.get_single_name() == "model";
}

std::string absolute_word(const CLI::Option& option, const std::string& word) {
  const std::string& name = option.get_single_name();
  if (word.empty()) return word;
  if (name == "data") return absolute_training_word(word);
  if (name == "validation") return absolute_validation_word(word);
  const bool is_path = takes_a_path(option) && !(name == "model" && names_preset(word));
  return is_path ? std::filesystem::absolute(word).string() : word;
}

/// Whether `word` is in the text, and not as the start of a longer one.
bool mentions(const std::string& text, const std::string& word) {
  for (size_t at = 0; (at = text.find(word, at)) != std::string::npos; ++at) {
    const unsigned char next = text[at + word.size()];
    if (std::isalnum(next) == 0 && next != '-' && next != '_') return true;
  }
  return false;
}

/// The options of a command, as one layer of values after another is put beneath those that it has.
class Layers {
 public:
  explicit Layers(CLI::App& command) : command_(command) { settle_given(); }

  bool has(const std::string& name) const { return command_.count("--" + name) > 0; }
  /// No later layer sets this option.
  void settle(const std::string& name, const std::string& source) {
    settled_.insert(find(name, source).get_single_name());
  }

  void add(const OptionValues& values, const std::string& source) {
    for (const auto& [name, words] : values) {
      if (name.starts_with(kRunFilePrefix)) continue;
      CLI::Option& option = find(name, source);
      check_usage(name != "config" && name != "help", "{} can't set {}; give that on the command line.", source, name);
      if (!settled_.insert(name).second || words.empty()) continue;
      const int most = std::max(1, option.get_items_expected_max());
      check_usage(std::ssize(words) <= most, "{} gives {} values for {}, which takes {}.", source, words.size(), name,
                  most);
      for (const std::string& word : words) {
        check_usage(!takes_a_path(option) || (word != "true" && word != "false"),
                    "{0} sets {1} to {2}, but it takes a path. To turn it off, leave it out or write unset = \"{1}\"; "
                    "for a path of that name, write \"./{2}\".",
                    source, name, word);
      }
      try {
        option.add_result(words)->run_callback();
      } catch (const CLI::ParseError& error) {
        throw Exit(kBadUsage, fmt::format("{}: {}", source, as_sentence(error.what())));
      }
    }
    settle_given();
  }

  /// What a run's folder should keep of the options that are set.
  OptionValues values() const {
    OptionValues values;
    for (const CLI::Option* option : command_.get_options()) {
      if (option->count() == 0 || kNeverSaved.contains(option->get_single_name())) continue;
      for (const std::string& word : option->reduced_results()) {
        // A shell's >(...) names a pipe that ends with this process.
        if (!word.starts_with("/dev/fd/")) values[option->get_single_name()].push_back(absolute_word(*option, word));
      }
    }
    return values;
  }

 private:
  void settle_given() {
    for (const CLI::Option* option : command_.get_options()) {
      if (option->count() > 0) settled_.insert(option->get_single_name());
    }
    for (const auto& [given, cancelled] : kCancellations) {
      if (has(given) && command_.get_option(std::string("--") + given)->results().back() != "false")
        settled_.insert(cancelled);
    }
  }

  CLI::Option& find(const std::string& name, const std::string& source) const {
    if (CLI::Option* option = command_.get_option_no_throw("--" + name)) return *option;
    std::vector<std::string> known;
    for (const CLI::Option* option : command_.get_options()) known.push_back(option->get_single_name());
    throw Exit(kBadUsage, fmt::format("{} names \"{}\", which is no option of `weft {}`{}", source, name,
                                      command_.get_name(), suggestion(name.substr(name.rfind('.') + 1), known)));
  }

  CLI::App& command_;
  std::set<std::string> settled_;
};

OptionValues read_config(const std::string& path) {
  try {
    return read_options(path);
  } catch (const Error& error) {
    throw Exit(kBadUsage, error.what());
  }
}

/// The command that began a branch may be given again, to resume it. One that would begin another may not.
void check_same_branch(const OptionValues& given, const OptionValues& saved, const std::string& out) {
  const auto word = [](const OptionValues& values, const char* name, const char* absent) {
    return values.contains(name) ? values.at(name).at(0) : absent;
  };
  if (!given.contains("resume-from")) return;
  check(saved.contains("resume-from") &&
            resolved_path(word(given, "resume-from", "")) == resolved_path(word(saved, "resume-from", "")) &&
            word(given, "skip-batches", "0") == word(saved, "skip-batches", "0"),
        "--resume-from starts a new run, and {} already holds another; choose a new --out.", out);
}

void inherit_from_run(Layers& layers, TrainOptions& options) {
  const OptionValues given = layers.values();
  const std::optional<RunFile> file = RunFile::read(options.out);
  std::optional<Checkpoint> start = peek_at_newest(options.out);
  // The saved export is the result of training, and may be the only copy of it, so scoring leaves it alone.
  if (!options.trains()) layers.settle("export", "--steps 0");
  // Whether to merge is said along with where to export.
  if (given.contains("export")) layers.settle("merge", "--export");
  OptionValues saved;
  if (start) {
    saved = file ? file->options : options_of(*start);
    check_same_branch(given, saved, options.out);
    if (options.steps == 0) saved.erase("data");
    layers.add(saved, file ? RunFile::path_in(options.out) : start->folder());
  } else {
    // Where nothing was saved, a command that names a model begins afresh.
    if (file && options.model.empty() && options.resume_from.empty())
      layers.add(file->options, RunFile::path_in(options.out));
    if (options.resume_from.empty()) return;
    start = peek_at(options.resume_from);
    options.parent = start->folder();
    saved = options_of(*start);
    layers.add(saved, start->folder());
  }
  options.start = start->folder();
  // A checkpoint has all that a run needs of its model, so the original may have gone.
  const bool same_model = given.contains("model") && saved.contains("model") && given.at("model") == saved.at("model");
  if (!given.contains("model") || (same_model && !std::filesystem::exists(options.model))) {
    options.model_checkpoint = start->folder();
    if (options.model.empty()) options.model = start->folder();
  }
}

}  // namespace

void complete_options(CLI::App& command, TrainOptions& options) {
  Layers layers(command);
  const auto apply_unset = [&] {
    for (const std::string& name : options.unset) layers.settle(name, "--unset");
  };
  apply_unset();
  for (const std::string& path : std::vector(options.config.rbegin(), options.config.rend())) {
    layers.add(read_config(path), path);
  }
  apply_unset();
  check_usage(!options.no_save || options.out.empty(), "--no-save and --out contradict each other; give one.");
  check_usage(options.skip_batches == 0 || !options.resume_from.empty(),
              "--skip-batches needs --resume-from, the checkpoint after which to skip them, and a new --out.");
  check_usage(options.betas.size() == 2, "--betas takes two numbers, such as 0.9 0.95.");
  const bool wants_cooldown = layers.has("cooldown"), wants_validation = options.validate_every > 0;

  check_not_in_checkpoint("--out", options.out);
  const OptionValues given = layers.values();
  inherit_from_run(layers, options);
  check_usage(!options.model.empty(), "--model is required{}. See `weft {} --help`.",
              options.out.empty() ? "" : fmt::format(", since {} holds no run to resume", options.out),
              command.get_name());
  check_usage(!wants_cooldown || options.schedule == LearningRateSchedule::Kind::wsd,
              "--cooldown needs --schedule wsd.");
  check_usage(!wants_validation || !options.validation.empty(), "--validate-every requires --validation.");
  check_usage(!given.contains("merge") || !options.merge || given.contains("export"),
              "--merge needs --export, the folder for the merged model.");
  options.values = layers.values();
  for (const auto& [name, words] : options.values) {
    if (!given.contains(name)) options.inherited.insert(name);
  }
}

std::string with_notes_on_saved_options(std::string message, const TrainOptions& options) {
  const std::string cause = message;
  for (const std::string& name : options.inherited) {
    if (kNeededByEveryRun.contains(name)) continue;
    const std::vector<std::string>& words = options.values.at(name);
    const auto is_mentioned = [&](const std::string& word) {
      const size_t slash = word.find('/');
      return slash != std::string::npos && mentions(cause, word.substr(slash));
    };
    if (!mentions(cause, "--" + name) && std::ranges::none_of(words, is_mentioned)) continue;
    message += fmt::format("\n--{0} {1} comes from the saved run; give another value, or drop it with --unset {0}.",
                           name, fmt::join(words, " "));
  }
  return message;
}

}  // namespace weft::cli
