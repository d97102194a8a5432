#include "weft/cli/run/banner.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "weft/cli/documents.h"

#include "weft/launch/environment.h"

namespace weft::cli {
namespace {

std::string describe_saves(const TrainOptions& options) {
  if (options.no_save) return "Nothing is saved on the way.";
  const bool periodic = options.save_every.steps > 0 || options.save_every.seconds > 0;
  const std::string interval = to_string(options.save_every) + (options.save_every.steps > 0 ? " steps" : "");
  if (!options.out.empty()) {
    return fmt::format("Saving in {}{} at the end.", options.out, periodic ? " every " + interval + ", and" : "");
  }
  return periodic ? fmt::format("There is no --out, so after {} the run makes a folder here to save in.", interval)
                  : "There is no --out to save in.";
}

void show_data(Console& console, const RunSetup& setup) {
  for (const DataSet& set : setup.data) {
    const std::string share = setup.data.size() > 1 ? fmt::format(", {:.4g}% of the samples", 100 * set.share) : "";
    std::vector<std::string> lines{fmt::format("{}: {} tokens", set.tokens.name(), set.tokens.size())};
    if (set.tokens.has_documents()) lines = describe_documents(set, setup.options);
    lines[0] += share;
    for (const std::string& line : lines) console.say(line);
  }
  if (const auto set = std::ranges::find_if(setup.data, &TokenStream::has_documents, &DataSet::tokens);
      set != setup.data.end()) {
    console.say("The first document:\n" + sample_of(*set));
    if (setup.options.no_shuffle) console.say("With --no-shuffle, the rows with the longest documents come first.");
  }
  if (!setup.document_ends.empty())
    console.say(fmt::format("Attention and positions restart after token {}.", fmt::join(setup.document_ends, " or ")));
  if (setup.data[0].tokens.is_text())
    console.say("The text is read as bytes, with no --tokenizer: each byte is a token.");
}

}  // namespace

void show_banner(Console& console, const RunSetup& setup, const Course& course,
                 const std::optional<Checkpoint>& start) {
  const TrainOptions& options = setup.options;
  console.say(fmt::format("{}: {} parameters in {} on {} ({})", options.model, setup.source.config.parameter_count(),
                          setup.describe_types(), setup.launch.device == DeviceKind::cuda ? "cuda" : "cpu",
                          to_string(setup.mesh)));
  if (const ModelConfig& model = setup.source.config; model.experts > 0) {
    console.say(fmt::format("Of those, {} are active for each token. The experts' balancing loss has a weight of {}.",
                            model.active_parameter_count(), model.balance_weight));
  }
  if (start) {
    console.say(fmt::format("Resuming from step {} in {}.", start->step(),
                            options.parent.empty() ? options.out : options.parent));
  } else if (!setup.source.weights) {
    console.say("The weights are random, since --model gives only a shape. To fine-tune, give a folder with weights.");
  }
  for (const std::string& notice : setup.tuning.notices) console.say(notice);
  for (const std::string& notice : setup.notices) console.say(notice);
  for (const DataSet& set : setup.validation) {
    if (!set.tokens.has_documents()) continue;
    for (const std::string& line : describe_documents(set, options)) console.say(line);
  }
  if (!options.trains()) return;
  if (start) {
    for (const std::string& change : changes_since(*start, setup, course)) console.say(change);
    if (course.steps == start->step()) {
      return console.say(
          fmt::format("The run has ended. Give a larger {} to go on.", options.epochs ? "--epochs" : "--steps"));
    }
  }
  show_data(console, setup);
  const LearningRateSchedule& schedule = course.schedule;
  console.say(fmt::format("{} x {} tokens a step, to step {}, at a learning rate of up to {} ({}, warm-up {})",
                          options.batch, options.seq, course.steps, schedule.peak, name_of(schedule.kind),
                          schedule.warmup));
  if (options.optimizer == OptimizerKind::muon)
    console.say("Muon trains the matrices of the blocks' projections, and AdamW the rest.");
  if (schedule.warmup > course.steps)
    console.say("The run ends before its warm-up does, so it never reaches that rate.");
  if (options.steps > course.steps)
    console.say(fmt::format("--epochs {} ends the run before --steps.", *options.epochs));
  console.say(describe_saves(options));
  if (!options.no_save && detail::process::launcher_kills_at_once()) {
    console.say(
        fmt::format("mpirun kills its ranks within a second of SIGTERM or Ctrl-C, so only periodic saves count here.{}",
                    options.out.empty() ? "" : " To save and stop, send mpirun SIGUSR1."));
  }
}

}  // namespace weft::cli
