#include "weft/cli/run/rank_run.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "weft/cli/loss_plot.h"
#include "weft/cli/profile.h"
#include "weft/cli/run/banner.h"
#include "weft/cli/run/metrics_file.h"
#include "weft/cli/run/validation.h"
#include "weft/models/parallelize.h"

namespace weft::cli {

using namespace detail;

namespace {

double seconds_since(std::chrono::steady_clock::time_point start) {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

RankRun::RankRun(const RunSetup& setup, const DeviceMesh& mesh)
    : setup_(setup),
      options_(setup.options),
      mesh_(mesh),
      console_(mesh.rank() == 0),
      interruptions_(mesh),
      saver_(setup, mesh, console_),
      health_(setup.source.config.vocab_size) {
  const std::optional<Checkpoint> resumed = saver_.latest(), start = find_start(resumed);
  share_errors(mesh, "claiming the outputs", [&] {
    if (mesh.rank() == 0) results_.emplace(setup, course_, resumed, progress_.step, saver_, console_);
  });
  exports_ = Poll(mesh, "asking whether to export").any(results_ && results_->exports());
  rank_.emplace(setup, mesh, start ? std::optional(start->tensors()) : std::nullopt);
  rank_->trainer.set_steps_taken(progress_.step);
  // Scoring or exporting a run doesn't change what it will resume with.
  if (results_ && !options_.out.empty() && (options_.trains() || !resumed)) results_->write_run_file(options_.out);
  show_banner(console_, setup, course_, start);
}

std::optional<Checkpoint> RankRun::find_start(const std::optional<Checkpoint>& resumed) {
  std::optional<Checkpoint> start = resumed;
  if (resumed) {
    progress_ = resumed_progress(*resumed, setup_);
  } else if (!options_.parent.empty()) {
    share_errors(mesh_, "verifying --resume-from",
                 [&] { start.emplace(options_.parent).verify(mesh_.rank(), mesh_.size()); });
    progress_ = branched_progress(*start, setup_);
  }
  check(resumed || options_.out.empty() || !setup_.data.empty(), "{} holds no checkpoint, and a new run needs --data.",
        options_.out);
  if (!setup_.data.empty()) {
    loader_.emplace(setup_.mix(), data_mesh(mesh_), setup_.loader_options());
    loader_->seek(progress_.position);
    if (start) loader_->set_taken(progress_.taken);
    if (!resumed && options_.skip_batches > 0)
      loader_->seek(setup_.position_after(progress_.position, options_.skip_batches));
    progress_.position = loader_->position();
    progress_.taken = loader_->taken();
  }
  course_ = setup_.course_from(progress_.step, progress_.position);
  if (!start) return start;

  // A finished run may be started again, but a branch must have something to do.
  const int64_t least = progress_.step + (resumed ? 0 : 1);
  check(!options_.trains() || course_.steps >= least,
        "{} is already at step {}, and this run would end at step {}. Give --steps {} or more{}.",
        resumed ? options_.out : options_.parent, progress_.step, course_.steps, least,
        options_.epochs ? ", or more --epochs" : "");
  health_ = Health(setup_.source.config.vocab_size, progress_.health);
  judged_step_ = progress_.step;
  assessment_ = {start->manifest().standing(), "the loss had risen far above its best"};
  return start;
}

std::optional<std::string> RankRun::run() {
  if (progress_.step >= course_.steps || progress_.owes_score) score_the_start();
  if (progress_.step < course_.steps) train_to_the_end();

  std::vector<std::string> problems = keep_the_weights();
  const std::string resume = fmt::format("`weft train --out {}`", shell_word(saver_.folder()));
  const bool is_saved = saver_.saved_step() == progress_.step && assessment_.standing != Standing::blown_up;
  if (!problems.empty() && is_saved) {
    problems.push_back(fmt::format("Step {} is saved, and {} goes on from there.", progress_.step, resume));
  }
  share_errors(mesh_, "ending the run", [&] {
    if (results_) results_->logs().finish();
    check(problems.empty(), "{}", fmt::format("{}", fmt::join(problems, "\n")));
    check(options_.trains() || !results_ || !results_->logs().has_failed(), "the score could not be logged.");
  });
  if (!interruptions_.has_stopped()) return std::nullopt;
  return fmt::format("stopped by a signal at step {}; {} resumes.", progress_.step,
                     options_.out.empty() ? resume : "the same command");
}

std::vector<std::string> RankRun::keep_the_weights() {
  std::vector<std::string> problems;
  const auto note = [&](std::string problem) {
    if (!problem.empty()) problems.push_back(std::move(problem));
  };
  note(interruptions_.failure());
  note(describe_bad_gradients());
  const bool had_folder = !saver_.folder().empty();
  const bool exports = exports_ && !interruptions_.has_stopped() && problems.empty();
  const std::string blow_up = had_folder || exports ? describe_blow_up() : "";
  note(blow_up);
  if (had_folder) note(save_at_the_end());
  if (exports && blow_up.empty()) note(export_weights());

  // A run that fails before it has a folder makes one, since its weights would otherwise be nowhere.
  if (had_folder || problems.empty() || options_.no_save || batch_ == nullptr) return problems;
  if ((standing() != Standing::blown_up || (exports && assessment_.in_range)) && ensure_folder())
    note(save_at_the_end());
  return problems;
}

void RankRun::score_the_start() {
  Record record{progress_.step};
  validate(setup_, mesh_, rank_->trainer, interruptions_, console_, record);
  if (!results_ || record.values.empty()) return;
  options_.trains() ? results_->logs().write_missing(record) : results_->logs().write(record);
}

void RankRun::train_to_the_end() {
  const Range steps{progress_.step + 1, course_.steps + 1};
  Profile profile(options_, mesh_, steps, console_);
  LossPlot plot(steps);
  saver_.restart_clock();
  while (progress_.step < course_.steps && describe_bad_gradients().empty()) {
    profile.before(progress_.step + 1);
    const bool had_exploded = health_.has_exploded();
    const std::optional<StepReport> report = train_step();
    if (!report) break;
    const auto& [step, last_step, result, seconds, peak_bytes, tokens] = *report;
    profile.after(step);
    if (result.count > 0) plot.add(step, result.loss);
    console_.show(*report);
    if (!result.updated) {
      console_.say(fmt::format("step {}  skipped: {}", step,
                               has_bad_gradient(result) ? "the gradient is not finite" : "the batch has no targets"));
    }
    if (health_.has_exploded() && !had_exploded) {
      console_.warn(
          fmt::format("the loss has blown up at step {}, to {:.4g} from {:.4g}.", step, result.loss, health_.best()));
    }

    Record record = record_of(*report);
    const bool is_scored = is_multiple(step, options_.validate_every) || step == last_step;
    if (is_scored) validate(setup_, mesh_, rank_->trainer, interruptions_, console_, record);
    progress_.owes_score = is_scored && interruptions_.has_stopped();
    if (results_) results_->logs().write(record);

    if (step < last_step && saver_.is_due(step, interruptions_.take_alarm())) {
      if (ensure_folder()) save();
      saver_.report_failure();
    }
  }
  profile.after(progress_.step, /*run_ends=*/true);
  if (const std::string picture = plot.draw(); console_.on_terminal() && !picture.empty()) console_.say(picture);
  if (!profile.summary().empty()) console_.say(profile.summary());
}

std::optional<StepReport> RankRun::train_step() {
  const auto start = std::chrono::steady_clock::now();
  const Batch* batch = nullptr;
  const auto read = [&] { batch = options_.epochs ? &loader_->next_in_epoch() : &loader_->next(); };
  if (!interruptions_.allow(read, saver_.wants_alarm())) return std::nullopt;
  batch_ = batch;
  rank_->trainer.set_learning_rate(course_.schedule.at(++progress_.step));
  const StepResult result = rank_->trainer.step(*batch);

  progress_.position = loader_->position();
  progress_.taken = loader_->taken();
  progress_.tokens += result.count;
  health_.observe(result);
  return StepReport{progress_.step,
                    course_.steps,
                    result,
                    seconds_since(start),
                    mesh_.device().peak_bytes(),
                    loader_->tokens_in_batch()};
}

Record RankRun::record_of(const StepReport& report) const {
  const double flops = setup_.source.config.flops_per_token(options_.seq) + setup_.tuning.extra_flops_per_token;
  const auto targets = static_cast<double>(report.result.count), tokens = static_cast<double>(report.tokens);
  // A mean over no targets is not a number, and the logs say so.
  Record record{report.step,
                {{"loss", targets > 0 ? report.result.loss : NAN},
                 {"grad_norm", targets > 0 ? report.result.grad_norm : NAN},
                 {"lr", course_.schedule.at(report.step)},
                 {"step_seconds", report.seconds},
                 {"tokens_per_second", tokens / report.seconds},
                 {"peak_bytes", static_cast<double>(report.peak_bytes)},
                 {"targets", targets},
                 {"tokens_seen", static_cast<double>(progress_.tokens)},
                 {kWallSecondsKey, (results_ ? results_->logs().earlier_seconds() : 0) + seconds_since(started_)},
                 // Masks skip a share of the products that no rank knows, so there is no honest count of them.
                 setup_.has_positions ? std::pair("tokens", tokens)
                                      : std::pair("flops_per_second", tokens * flops / report.seconds)},
                !report.result.updated};
  for (const char* name : {MixtureOfExperts::kBalance, MixtureOfExperts::kImbalance}) {
    if (report.result.metrics.contains(name)) record.values.emplace_back(name, report.result.metrics[name]);
  }
  return record;
}

Standing RankRun::standing() {
  if (std::exchange(judged_step_, progress_.step) == progress_.step) return assessment_.standing;
  const Standing before = std::exchange(assessment_, assess_weights(setup_, mesh_, *rank_, health_, *batch_)).standing;
  // Weights that have blown up by the end are an error, which says all this.
  const bool ends =
      progress_.step == course_.steps || interruptions_.has_stopped() || !describe_bad_gradients().empty();
  if (assessment_.standing > before && (!ends || assessment_.standing == Standing::doubtful)) {
    const std::string good = last_good_checkpoint(saver_.folder());
    console_.warn(fmt::format("the weights of step {} {}: {}.{}", progress_.step,
                              assessment_.standing == Standing::doubtful ? "are doubtful" : "have blown up",
                              assessment_.symptom,
                              good.empty() ? "" : fmt::format(" {} stays until the loss recovers.", good)));
  }
  return assessment_.standing;
}

bool RankRun::ensure_folder() {
  if (!saver_.folder().empty()) return true;
  if (!saver_.make_own_folder()) return false;
  console_.say(fmt::format("Saving in {0}; `weft train --out {0}` resumes from there.", saver_.folder()));
  if (!results_) return true;
  results_->logs().add_folder(saver_.folder());
  try {
    results_->write_run_file(saver_.folder());
  } catch (const Error& error) {
    console_.warn(error.what());  // Each checkpoint has the options too.
  }
  return true;
}

void RankRun::save() {
  progress_.health = health_.to_string();
  saver_.save(progress_.step, rank_->state(), checkpoint_attributes(setup_, course_, progress_), standing());
}

std::string RankRun::describe_bad_gradients() const {
  constexpr int64_t kMostInARow = 10;
  // A run that ends in the middle of a streak mustn't pass for a success.
  const int64_t limit = progress_.step < course_.steps ? kMostInARow : std::clamp<int64_t>(progress_.step, 1, 2);
  if (health_.bad_gradients() < limit) return {};
  return fmt::format(
      "the gradient has not been finite since step {}, and none of it has reached the weights. Lower --lr, or check "
      "the model's weights.",
      progress_.step + 1 - health_.bad_gradients());
}

std::string RankRun::describe_blow_up() {
  const Standing verdict = standing();
  if (verdict == Standing::good) return {};
  // After an explosion, weights that are on their way back may go on training, but are not a result.
  if (verdict == Standing::doubtful && (!health_.has_exploded() || interruptions_.has_stopped())) return {};
  std::string good = last_good_checkpoint(saver_.folder());
  if (good.empty()) good = options_.parent;
  return fmt::format("the weights of step {} have blown up{}: {}. {}", progress_.step,
                     options_.export_folder.empty() ? "" : ", and are not exported", assessment_.symptom,
                     good.empty()
                         ? "Start again with a lower --lr, or a longer --warmup."
                         : fmt::format("The last checkpoint before that is kept: go on with --resume-from {}, a "
                                       "new --out, and a lower --lr or --skip-batches.",
                                       shell_word(good)));
}

std::string RankRun::save_at_the_end() {
  saver_.finish();
  if (saver_.saved_step() != progress_.step) {
    save();
    saver_.finish();
  }
  if (saver_.saved_step() != progress_.step)
    return fmt::format("step {} is not saved: {}", progress_.step, saver_.failure());
  console_.say(fmt::format("Step {} is {} in {}.", progress_.step,
                           assessment_.standing == Standing::blown_up ? "set aside as blown up" : "saved",
                           saver_.folder()));
  return {};
}

std::string RankRun::export_weights() try {
  const ExportContents contents = results_ ? results_->export_contents(progress_.step)
                                           : ExportContents(setup_.source, setup_.tuning, options_.merge, setup_.dtype);
  contents.write(rank_->model, mesh_, options_.export_folder);
  console_.say(fmt::format("Exported to {}.", options_.export_folder));
  return {};
} catch (const SharedError& error) {
  return fmt::format("the export failed: {}", error.what());
}

}  // namespace weft::cli
