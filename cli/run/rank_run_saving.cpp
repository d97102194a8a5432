#include <algorithm>
#include <utility>

#include "weft/cli/run/rank_run.h"
#include "weft/models/llama_plan.h"

// The part of RankRun that decides whether the weights are worth keeping, and keeps them.

namespace weft::cli {

Standing RankRun::standing() {
  if (std::exchange(judged_step_, progress_.step) == progress_.step) return standing_;
  const Standing before = standing_;
  if (Poll(mesh_, "checking the weights").any(!are_in_range(rank_->model.state_dict()))) {
    standing_ = Standing::blown_up;
    symptom_ = "they are huge or not finite";
  } else {
    const StepResult last = rank_->trainer.evaluate(*batch_);
    double loss = last.count > 0 ? last.loss : NAN;
    // One hard batch mustn't condemn the weights.
    if (health_.judge(loss) != Standing::good) loss = std::fmin(loss, loss_on_other_data());
    standing_ = health_.judge(loss);
    symptom_ = fmt::format("the loss is {:.4g}, where it had been {:.4g}", loss, health_.best());
  }

  const bool goes_on =
      progress_.step < course_.steps && !interruptions_.has_stopped() && describe_bad_gradients().empty();
  if (standing_ == Standing::doubtful && before != standing_) {
    const std::string good = last_good_checkpoint(saver_.folder());
    console_.warn(fmt::format("at step {} {}.{}", progress_.step, symptom_,
                              good.empty() ? "" : fmt::format(" {} stays until the loss recovers.", good)));
  } else if (standing_ == Standing::blown_up && before != standing_ && goes_on) {
    console_.warn(
        fmt::format("step {} is not saved, since its weights have blown up: {}. The earlier checkpoints stay.",
                    progress_.step, symptom_));
  }
  return standing_;
}

double RankRun::loss_on_other_data() try {
  TokenLoader loader(setup_.mix(), data_mesh(mesh_),
                     {options_.batch, options_.seq, /*shuffle=*/true, options_.seed + 1});
  const Batch* batch = nullptr;
  share_errors(mesh_, "reading a batch to check the weights on", [&] { batch = &loader.next(); });
  return rank_->trainer.evaluate(*batch).loss;
} catch (const SharedError&) {
  return NAN;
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
                     options_.export_folder.empty() ? "" : ", and are not exported", symptom_,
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
  if (standing_ != Standing::blown_up)
    console_.say(fmt::format("Step {} is saved in {}.", progress_.step, saver_.folder()));
  return {};
}

std::string RankRun::export_weights() try {
  export_llama(setup_.source.config, rank_->model.state_dict(), options_.export_folder,
               results_ ? results_->export_options(progress_.step) : ExportOptions{.dtype = setup_.dtype});
  console_.say(fmt::format("Exported to {}.", options_.export_folder));
  return {};
} catch (const SharedError& error) {
  return fmt::format("the export failed: {}", error.what());
}

}  // namespace weft::cli
