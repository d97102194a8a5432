#include "weft/cli/run/saver.h"

#include <fmt/chrono.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "weft/cli/model_source.h"
#include "weft/cli/optimizer.h"
#include "weft/cli/run/outputs.h"
#include "weft/cli/stop_signals.h"
#include "weft/mesh/host_exchange.h"

namespace weft::cli {

using namespace detail;

namespace {

/// Those of the checkpoints in `folder` that can be read, newest first.
std::vector<Checkpoint> readable_checkpoints(const std::string& folder) {
  std::vector<Checkpoint> checkpoints;
  for (const int64_t step : is_folder(folder) ? checkpoint_steps(folder) : std::vector<int64_t>{}) {
    try {
      checkpoints.emplace_back(folder + "/" + checkpoint_name(step));
    } catch (const Error&) {
      continue;
    }
  }
  return checkpoints;
}

/// In a folder of data the name is a hidden one, so that the run is not read as data when it resumes.
std::string new_folder_name(const RunSetup& setup) {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  const std::string name = fmt::format("weft-run-{:%Y%m%d-%H%M%S}-{}", local, getpid());
  return data_folder_around(name, data_inputs(setup.options.data, setup.options.validation)) == nullptr ? name
                                                                                                        : "." + name;
}

}  // namespace

Saver::Saver(const RunSetup& setup, const DeviceMesh& mesh, Console& console)
    : setup_(setup), mesh_(mesh), console_(console) {
  if (!setup.options.out.empty()) open(setup.options.out);
}

void Saver::open(const std::string& folder) {
  const TrainOptions& options = setup_.options;
  checkpoints_.emplace(
      mesh_, folder,
      CheckpointOptions{options.keep, mesh_.rank() == 0 ? setup_.source.files : StringMap{}, options.keep_every});
  folder_ = folder;
}

bool Saver::make_own_folder() try {
  open(all_gather_text(mesh_, new_folder_name(setup_), "naming the run's folder").front());
  catch_stop_signals();
  return true;
} catch (const SharedError& error) {
  failure_ = error.what();
  restart_clock();
  return false;
}

std::optional<Checkpoint> Saver::latest() {
  std::optional<Checkpoint> checkpoint = checkpoints_ ? checkpoints_->latest(report_damage) : std::nullopt;
  if (checkpoint) saved_step_ = checkpoint->step();
  return checkpoint;
}

int64_t Saver::bytes_needed(Range steps) const {
  const TrainOptions& options = setup_.options;
  if (steps.size() == 0 && saved_step_) return 0;
  // What trains is saved in f32.
  const Tuning& tuning = setup_.tuning;
  int64_t bytes = 4 * tuning.trained_parameters + optimizer_bytes(setup_) +
                  (tuning.base.empty() ? tuning.frozen_parameters * size_of(setup_.dtype) : 0);
  for (const auto& [name, contents] : setup_.source.files) bytes += std::ssize(contents);

  // Nothing tells yet how often the clock will strike. An old checkpoint goes only once the new one is whole.
  const int64_t every = options.save_every.steps;
  const int64_t saves = every > 0 ? ceil_div(steps.end - 1, every) - (steps.begin - 1) / every : 1;
  const int64_t prunable = std::ranges::count_if(readable_checkpoints(folder_),
                                                 [](const Checkpoint& saved) { return saved.manifest().keep() > 0; });
  return bytes * std::max<int64_t>(1, std::min(saves, std::max(options.keep, 1) + 1 - prunable));
}

bool Saver::is_time() const {
  const double seconds = setup_.options.save_every.seconds;
  return seconds > 0 && std::chrono::steady_clock::now() - last_save_ >= std::chrono::duration<double>(seconds);
}

bool Saver::wants_alarm() const {
  return !setup_.options.no_save && (is_time() || (checkpoints_ && checkpoints_->has_failed()));
}

bool Saver::is_due(int64_t step, bool alarm) {
  const TrainOptions& options = setup_.options;
  if (options.no_save) return false;
  if (alarm) {
    finish();
    report_failure();
    if (Poll(mesh_, "asking whether it is time to save").any(is_time())) return true;
  }
  return is_multiple(step, options.save_every.steps) || is_multiple(step, options.keep_every);
}

void Saver::save(int64_t step, const StateDict& state, StringMap attributes, Standing standing) {
  finish();
  report_failure();
  try {
    checkpoints_->save(step, state, std::move(attributes), standing);
    step_in_flight_ = step;
  } catch (const SharedError& error) {
    failure_ = error.what();
  }
  restart_clock();
}

void Saver::finish() {
  const std::optional<int64_t> step = std::exchange(step_in_flight_, std::nullopt);
  if (!step) return;
  try {
    checkpoints_->wait();
    saved_step_ = step;
    failure_.clear();
    has_warned_ = false;
  } catch (const SharedError& error) {
    failure_ = error.what();
  }
}

void Saver::report_failure() {
  if (failure_.empty() || std::exchange(has_warned_, true)) return;
  console_.warn(fmt::format("a save failed: {} The run goes on, and tries again at the next.", failure_));
}

std::string last_good_checkpoint(const std::string& folder) {
  for (const Checkpoint& checkpoint : readable_checkpoints(folder)) {
    if (checkpoint.manifest().standing() == Standing::good) return checkpoint.folder();
  }
  return {};
}

}  // namespace weft::cli
