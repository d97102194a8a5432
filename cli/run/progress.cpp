#include "weft/cli/run/progress.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <sstream>

#include "weft/cli/model_source.h"
#include "weft/cli/run/run_file.h"
#include "weft/train/io/json.h"

namespace weft::cli {

using namespace detail;

namespace {

std::string describe_schedule(const LearningRateSchedule& schedule, const TrainOptions& options) {
  std::string text =
      fmt::format("{} after {} steps of warm-up, {}", schedule.peak, schedule.warmup, name_of(schedule.kind));
  if (schedule.kind == LearningRateSchedule::Kind::constant) return text;
  text += fmt::format(" to step {}", schedule.steps);
  if (schedule.kind == LearningRateSchedule::Kind::wsd)
    text += fmt::format(" with a cooldown of {}", schedule.cooldown);
  return options.min_lr ? fmt::format("{}, down to {}", text, *options.min_lr) : text;
}

std::string describe_data(const std::vector<DataSet>& sets) {
  if (sets.size() == 1) return sets[0].fingerprint;
  std::vector<std::string> parts;
  parts.reserve(sets.size());
  for (const DataSet& set : sets) parts.push_back(fmt::format("{}:{:.9g}", set.fingerprint, set.share));
  return fmt::format("{}", fmt::join(parts, " "));
}

/// What a run must keep to for as long as it lives.
StringMap identity_of(const RunSetup& setup) {
  return {{"weights", setup.weights_fingerprint},
          {"data", describe_data(setup.data)},
          {"seq", std::to_string(setup.options.seq)},
          {"seed", std::to_string(setup.options.seed)},
          {"order", setup.options.no_shuffle ? "in sequence" : "shuffled"}};
}

std::string describe_change(const Checkpoint& checkpoint, const std::string& key, const std::string& now) {
  return fmt::format("{} was {} and is now {}", key, checkpoint.attribute(key), now);
}

int64_t saved_count(const Checkpoint& checkpoint, const std::string& key) {
  return JsonField::parse(checkpoint.attribute(key), fmt::format("the {} in {}", key, checkpoint.folder()))
      .integer(0, INT64_MAX / 2);
}

/// The checkpoint's progress, with a count for each of the setup's data sets: 0 for those that it never read.
Progress saved_progress(const Checkpoint& checkpoint, const RunSetup& setup) {
  const auto attribute_or = [&](const char* key, const std::string& otherwise) {
    return checkpoint.has_attribute(key) ? checkpoint.attribute(key) : otherwise;
  };
  Progress progress{.step = checkpoint.step(), .position = saved_count(checkpoint, "position")};
  progress.tokens = checkpoint.has_attribute("tokens") ? saved_count(checkpoint, "tokens")
                                                       : progress.position * saved_count(checkpoint, "seq");
  progress.health = attribute_or("health", "");

  std::multimap<std::string, int64_t> counts;
  std::istringstream taken(
      attribute_or("taken", fmt::format("{} {}", checkpoint.attribute("data"), progress.position)));
  for (std::pair<std::string, int64_t> set; taken >> set.first >> set.second;) counts.insert(set);
  for (const DataSet& set : setup.data) {
    const auto found = counts.lower_bound(set.fingerprint);
    const bool is_known = found != counts.end() && found->first == set.fingerprint;
    progress.taken.push_back(is_known ? counts.extract(found).mapped() : 0);
  }
  return progress;
}

/// Why the checkpoint is not of the setup's model, once it has the RoPE that the options ask for; empty if it is.
std::string model_difference(const Checkpoint& checkpoint, const RunSetup& setup) {
  ModelSource saved = model_in(checkpoint);
  setup.options.rope.apply(saved);
  if (saved.config != setup.source.config) return "its model has another config";
  return checkpoint.attribute("weights") == setup.weights_fingerprint ? "" : "its model started from other weights";
}

/// One optimizer's state is of no use to another.
void check_same_optimizer(const Checkpoint& checkpoint, const RunSetup& setup) {
  const std::string saved =
      checkpoint.has_attribute("optimizer") ? checkpoint.attribute("optimizer") : name_of(OptimizerKind::adamw);
  check(saved == name_of(setup.options.optimizer),
        "{0} has the state of --optimizer {1}, and can't go on with {2}. Give --optimizer {1}, or start a new run from "
        "its weights alone, with --model {3} and a new --out.",
        checkpoint.folder(), saved, name_of(setup.options.optimizer), shell_word(checkpoint.folder()));
}

}  // namespace

StringMap run_attributes(const RunSetup& setup, const Course& course) {
  const TrainOptions& options = setup.options;
  StringMap attributes = identity_of(setup);
  attributes.insert({{"batch", std::to_string(options.batch)},
                     {"schedule", describe_schedule(course.schedule, options)},
                     {"optimizer", name_of(options.optimizer)},
                     {"betas", fmt::format("{}", fmt::join(options.betas, " "))},
                     {"eps", fmt::format("{}", options.eps)},
                     {"weight-decay", fmt::format("{}", options.weight_decay)},
                     {"clip", fmt::format("{}", options.clip)},
                     {"dtype", name_of(setup.dtype)},
                     {"gemm-dtype", name_of(options.gemm_dtype)},
                     {"mesh", to_string(setup.mesh)}});
  setup.tuning.add_attributes(attributes);
  if (const ModelConfig& model = setup.source.config; model.experts > 0)
    attributes["router-aux"] = fmt::format("{}", model.balance_weight);
  if (options.mask_documents) attributes["mask-documents"] = "true";
  return attributes;
}

StringMap checkpoint_attributes(const RunSetup& setup, const Course& course, const Progress& progress) {
  StringMap attributes = run_attributes(setup, course);
  attributes["options"] = inheritable_options(setup.resolved_options(course));
  if (!setup.tuning.base.empty()) attributes[Manifest::kBaseAttribute] = setup.tuning.base;
  attributes["position"] = std::to_string(progress.position);
  attributes["tokens"] = std::to_string(progress.tokens);
  attributes["health"] = progress.health;
  if (progress.owes_score) attributes["unscored"] = "true";
  for (size_t set = 0; set < setup.data.size(); ++set) {
    attributes["taken"] += fmt::format("{}{} {}", set > 0 ? " " : "", setup.data[set].fingerprint, progress.taken[set]);
  }
  return attributes;
}

Progress resumed_progress(const Checkpoint& checkpoint, const RunSetup& setup) {
  const std::string difference = model_difference(checkpoint, setup);
  check(difference.empty(), "{} belongs to another run: {}. Leave --model out to resume it, or choose another --out.",
        setup.options.out, difference);
  if (const ModelConfig saved = model_in(checkpoint).config; saved != setup.source.config) {
    fail(
        "{} belongs to another run: its RoPE has {}. Resume it as it was, or branch from it with --resume-from {} and "
        "a new --out.",
        setup.options.out, describe_rope(saved), checkpoint.folder());
  }
  check_same_optimizer(checkpoint, setup);
  // A run of no steps reads no training data, so it may score or export any checkpoint of its model.
  for (const auto& [key, value] : setup.options.trains() ? identity_of(setup) : StringMap{}) {
    check(
        checkpoint.attribute(key) == value,
        "{} belongs to another run: {}. Resume it as it was, or branch from it with --resume-from {} and a new --out.",
        setup.options.out, key == "data" ? "it was trained on other data" : describe_change(checkpoint, key, value),
        checkpoint.folder());
  }
  Progress progress = saved_progress(checkpoint, setup);
  progress.owes_score = checkpoint.has_attribute("unscored");
  return progress;
}

Progress branched_progress(const Checkpoint& checkpoint, const RunSetup& setup) {
  const std::string difference = model_difference(checkpoint, setup);
  check(difference.empty(), "--resume-from {} doesn't go with --model: {}. Leave --model out.", checkpoint.folder(),
        difference);
  check_same_optimizer(checkpoint, setup);
  const StringMap identity = identity_of(setup);
  const auto same = [&](const char* key) { return checkpoint.attribute(key) == identity.at(key); };
  // Under a new --seq, a set goes on after as many tokens as it had given.
  const auto carried = [&](int64_t samples) {
    return same("seed") && same("order") ? ceil_div(samples * saved_count(checkpoint, "seq"), setup.options.seq) : 0;
  };

  Progress progress = saved_progress(checkpoint, setup);
  progress.position = same("data") ? carried(progress.position) : 0;
  for (size_t set = 0; set < setup.data.size(); ++set) {
    // Documents are packed into other rows, so they start again.
    const bool starts_again = setup.data[set].tokens.has_documents() && !same("seq");
    progress.taken[set] = starts_again ? 0 : carried(progress.taken[set]);
    if (starts_again) progress.position = 0;
  }
  if (setup.data.size() == 1) {
    // A lone set's epochs are the run's, so its count is the position.
    progress.position = progress.taken[0] = same("data") ? progress.position : progress.taken[0] % setup.samples;
  }
  if (!same("data") || !same("seq")) progress.health.clear();
  return progress;
}

std::vector<std::string> changes_since(const Checkpoint& checkpoint, const RunSetup& setup, const Course& course) {
  std::vector<std::string> changes;
  for (const auto& [key, value] : run_attributes(setup, course)) {
    if (!checkpoint.has_attribute(key) || checkpoint.attribute(key) == value) continue;
    changes.push_back(key == "data" ? "The data has changed." : "The " + describe_change(checkpoint, key, value) + ".");
  }
  return changes;
}

}  // namespace weft::cli
