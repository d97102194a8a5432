#include "weft/cli/train.h"

#include <atomic>
#include <filesystem>
#include <utility>

#include "weft/cli/checkpoints.h"
#include "weft/cli/commands.h"
#include "weft/cli/loss_plot.h"
#include "weft/cli/memory_check.h"
#include "weft/cli/profile.h"
#include "weft/cli/report.h"
#include "weft/cli/stop_signals.h"
#include "weft/mesh/agreement.h"
#include "weft/mesh/host_exchange.h"
#include "weft/models/config_json.h"
#include "weft/models/export.h"
#include "weft/models/llama_plan.h"
#include "weft/train/checkpoint/checkpointer.h"

namespace weft::cli {
namespace {

constexpr int kMostSkippedInARow = 10;
/// EX_TEMPFAIL: the work isn't done, and the same command will go on with it.
constexpr int kStoppedStatus = 75;

bool is_due(int64_t step, int64_t every) { return every > 0 && step % every == 0; }

/// What every process must have the same, a line for each thing. Files may lie in different places.
std::string describe_run(const RunSetup& setup, const StringMap& attributes) {
  const TrainOptions& options = setup.options;
  std::string text = llama_config_json(setup.source.config, setup.dtype);
  for (const auto& [key, value] : attributes) text += fmt::format("{} {}\n", key, value);
  return text + fmt::format(
                    "steps {}\nmicro-batch {}\nvalidation {} every {}\nout {} every {}\nexport {}\n"
                    "traced steps {}\n",
                    setup.steps, options.micro_batch, setup.validation_fingerprint, options.validate_every,
                    !options.out.empty(), options.save_every, !options.export_folder.empty(),
                    options.profile || !options.trace.empty() ? options.trace_steps : 0);
}

/// Throws at a token outside the vocabulary. It takes far less time than scoring them.
void check_tokens(const TokenStream& stream) {
  std::vector<int32_t> tokens(1 << 16);
  for (int64_t first = 0; first < stream.size(); first += std::ssize(tokens)) {
    stream.read(first, std::span(tokens).first(std::min(std::ssize(tokens), stream.size() - first)));
  }
}

/// One rank's part in `weft train`. Only rank 0 reports.
class RankRun {
 public:
  RankRun(const RunSetup& setup, const StringMap& attributes, const DeviceMesh& mesh)
      : setup_(setup),
        options_(setup.options),
        attributes_(attributes),
        mesh_(mesh),
        stop_poll_(mesh, "asking whether to stop") {
    check_same_on_all_ranks(mesh, "the run", describe_run(setup, attributes));
    if (setup.steps > 0) check_run_fits(setup, mesh);
    if (mesh.rank() == 0) {
      console_.emplace(setup.steps);
      files_ = setup.source.files;
    }
    if (setup.data) loader_.emplace(*setup.data, data_mesh(mesh), setup.loader_options());
    const std::optional<TensorStore> saved = options_.out.empty() ? std::nullopt : open_checkpoints();
    if (mesh.rank() == 0) {
      if (!options_.export_folder.empty()) prepare_export_folder(options_.export_folder);
      if (!options_.metrics.empty()) metrics_.emplace(options_.metrics, step_);
    }
    rank_.emplace(setup, mesh, saved);
    rank_->trainer.set_steps_taken(step_);
    say(fmt::format("{}: {} parameters in {} on {} ({})", options_.model, setup.source.config.parameter_count(),
                    name_of(setup.dtype), mesh.device().kind() == DeviceKind::cuda ? "cuda" : "cpu",
                    to_string(mesh.shape())));
  }

  /// The step at which a signal stopped the run, if one did.
  std::optional<int64_t> run() {
    if (step_ < setup_.steps) {
      train_to_the_end();
    } else if (const std::optional<Validation> validation = validate(); validation && metrics_ && setup_.steps == 0) {
      metrics_->write(step_, nullptr, validation);
    }
    if (checkpoints_) {
      save();
      checkpoints_->wait();
      say(fmt::format("Step {} is saved in {}.", step_, options_.out));
    }
    if (stopped_) return step_;
    if (!options_.export_folder.empty()) {
      export_llama(setup_.source.config, rank_->model.state_dict(), options_.export_folder,
                   {.dtype = setup_.dtype, .files = files_});
      say(fmt::format("Exported to {}.", options_.export_folder));
    }
    return std::nullopt;
  }

 private:
  void say(std::string_view line) {
    if (console_) console_->say(line);
  }

  /// Takes the folder, and returns the state to resume from, if there is any.
  std::optional<TensorStore> open_checkpoints() {
    checkpoints_.emplace(mesh_, options_.out, CheckpointOptions{options_.keep, files_});

    const std::optional<Checkpoint> saved = checkpoints_->latest(report_damage);
    if (!saved) {
      check(loader_.has_value(), "{} holds no checkpoint, and a new run needs --data.", options_.out);
      return std::nullopt;
    }
    const std::vector<std::string> changes = check_resumable(*saved, setup_, attributes_);
    saved_step_ = step_ = saved->step();
    if (setup_.steps == 0) files_ = saved->attachments();
    if (loader_) loader_->seek(saved_position(*saved));
    say(fmt::format("Resuming from step {} in {}.", step_, options_.out));
    for (const std::string& change : changes) say(fmt::format("The {}.", change));
    return saved->tensors();
  }

  /// A signal may reach only some processes, and at different moments, so the ranks decide together.
  bool should_stop() { return stopped_ = stopped_ || (checkpoints_ && stop_poll_.any(stop_requested())); }

  void train_to_the_end() {
    say(fmt::format("{}: {} tokens; {} x {} a step, at a learning rate of up to {}", setup_.data->name(),
                    setup_.data->size(), options_.batch, options_.seq, setup_.schedule.peak));

    int skipped_in_a_row = 0;
    const Range steps{step_ + 1, setup_.steps + 1};
    Profile profile(options_, mesh_, steps);
    LossPlot plot(steps);
    while (step_ < setup_.steps && !should_stop()) {
      profile.before(step_ + 1);
      const StepReport report = train_step();
      profile.after(step_);
      plot.add(step_, report.result.loss);
      if (console_) console_->show(report);
      const bool validates = is_due(step_, options_.validate_every) || step_ == setup_.steps;
      const std::optional<Validation> validation = validates ? validate() : std::nullopt;
      if (metrics_) metrics_->write(step_, &report, validation);

      if (report.result.updated) {
        skipped_in_a_row = 0;
        // After a skipped step the weights are suspect, and mustn't push a good checkpoint out.
        if (is_due(step_, options_.save_every)) save();
      } else {
        say(fmt::format("step {}  skipped: the gradient is not finite", step_));
        // A run that ends in the middle of a streak mustn't pass for a success.
        const int64_t limit = step_ < setup_.steps ? kMostSkippedInARow : std::min<int64_t>(2, step_);
        ++skipped_in_a_row;
        if (skipped_in_a_row >= limit) barrier(mesh_, "giving up");  // Rank 0 finishes its report first.
        check(skipped_in_a_row < limit,
              "the gradient has not been finite since step {}, and none of it has reached the weights. Lower --lr, or "
              "check the model's weights.",
              step_ + 1 - skipped_in_a_row);
      }
      if (checkpoints_) checkpoints_->check_progress();
    }
    profile.after(step_, /*run_ends=*/true);
    if (const std::string picture = plot.draw(); console_ && console_->on_terminal() && !picture.empty()) say(picture);
    if (!profile.summary().empty()) say(profile.summary());
  }

  StepReport train_step() {
    const auto start = std::chrono::steady_clock::now();
    const double lr = setup_.schedule.at(++step_);
    rank_->trainer.set_learning_rate(lr);
    const StepResult result = rank_->trainer.step(loader_->next());
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    return {step_, result, lr, took.count(), mesh_.device().peak_bytes()};
  }

  /// Nothing if there is no held-out data, or if the run is stopped meanwhile.
  std::optional<Validation> validate() {
    if (!setup_.validation) return std::nullopt;
    Validation total;
    for (const Batch& batch : TokenLoader(*setup_.validation, data_mesh(mesh_),
                                          {.batch = options_.batch, .seq = options_.seq, .shuffle = false})) {
      if (should_stop()) return std::nullopt;
      const StepResult result = rank_->trainer.evaluate(batch);
      total.loss += result.loss * static_cast<double>(result.count);
      total.tokens += result.count;
    }
    total.loss /= static_cast<double>(total.tokens);
    if (console_) console_->show(step_, total);
    return total;
  }

  void save() {
    if (std::exchange(saved_step_, step_) == step_) return;
    checkpoints_->save(step_, rank_->state(), with_position(attributes_, loader_->position()));
  }

  const RunSetup& setup_;
  const TrainOptions& options_;
  const StringMap& attributes_;
  DeviceMesh mesh_;
  Poll stop_poll_;
  StringMap files_;  ///< What goes with the weights, on the rank that writes it.
  std::optional<Console> console_;
  std::optional<MetricsFile> metrics_;
  std::optional<TokenLoader> loader_;
  std::optional<Checkpointer> checkpoints_;

  std::optional<RankTrainer> rank_;
  int64_t step_ = 0;
  int64_t saved_step_ = -1;
  bool stopped_ = false;
};

}  // namespace

void train(const TrainOptions& options) {
  check(!options.data.empty() || options.steps == 0, "give the files to train on with --data.");
  RunSetup setup(options);
  std::error_code absent;
  check(!setup.source.weights || !std::filesystem::equivalent(options.model, options.export_folder, absent),
        "--export would overwrite the --model, {}; choose another folder.", options.model);
  // With nothing else to do, a run of no steps scores its data.
  if (setup.steps == 0 && !setup.validation && options.out.empty() && options.export_folder.empty()) {
    check(setup.data.has_value(), "--steps 0 needs something to do: --validation or --export.");
    setup.validation = setup.data;
  }
  // Found only after the last step, a bad token would cost the run its save and its export.
  if (setup.validation && setup.steps > 0) check_tokens(*setup.validation);

  const StringMap attributes = run_attributes(setup);
  std::atomic<bool> stopped = false;
  std::string farewell;  // Stays empty in the processes of other ranks.
  launch(setup.mesh, setup.launch, [&](const DeviceMesh& mesh) {
    // Until all the ranks have arrived there is nothing to save, and a signal ends the process.
    if (!options.out.empty()) catch_stop_signals();
    const std::optional<int64_t> step = RankRun(setup, attributes, mesh).run();
    stopped = step.has_value();
    if (step && mesh.rank() == 0)
      farewell = fmt::format("stopped by a signal at step {}; the same command resumes.", *step);
  });
  if (stopped) throw Exit(kStoppedStatus, farewell);
}

}  // namespace weft::cli
