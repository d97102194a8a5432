#pragma once

#include <functional>
#include <list>
#include <memory>
#include <vector>

#include "weft/dtensor/ops/dropout.h"
#include "weft/dtensor/ops/loss.h"
#include "weft/nn/module.h"
#include "weft/runtime/executable.h"
#include "weft/train/batch.h"
#include "weft/train/metrics.h"
#include "weft/train/optimizer.h"

namespace weft {

namespace detail {
class Tally;
}  // namespace detail

/// The summed loss of a micro-batch, and how many things it is summed over. It is called only to be recorded.
/// It and the model may also call `add_loss` and `add_metric`.
using LossFunction = std::function<Loss(const Batch&)>;

struct TrainerOptions {
  /// For parameters that have no memory yet: see `materialize`.
  DType dtype = DType::f32;
  uint64_t seed = 0;  ///< Also of dropout.

  OptimizerOptions optimizer;
  /// Samples that a rank takes at a time while gradients accumulate. With 0 it takes all of its share. A pipeline then
  /// takes about four micro-batches per stage, unless the loss couples samples and so needs them all at once.
  int64_t micro_batch = 0;
  /// Otherwise gradients are reduced once a step, and each rank keeps unsharded ones until then.
  bool reduce_every_micro_batch = true;
  AsyncTp async_tp = AsyncTp::automatic;
  /// Whether SwiGLU and residuals run as epilogues of the GEMMs beside them; by default, on CUDA.
  std::optional<bool> fuse;
  /// A debugging aid: see Executable::bind.
  bool poison_memory = false;
  /// For a pipeline: a batch of any size, from which the Trainer learns which stage first uses each parameter before it
  /// gives that memory. It is needed only to save memory and traffic, where modules aren't registered as they run.
  std::optional<Batch> example;
};

/// The same on every rank.
struct StepResult {
  double loss = 0;       ///< The mean over the global batch, without auxiliary losses; 0 if nothing in it counts.
  int64_t count = 0;     ///< What it is the mean of.
  double grad_norm = 0;  ///< Of the mean gradient, before clipping.
  bool updated = false;  ///< False if the count was zero or the gradient not finite: then nothing has changed.
  Metrics metrics;       ///< Those of `add_metric` and `add_loss`.
};

/// Records forward, backward and update the first time it meets a shape of batch, and replays them after that.
class Trainer {
 public:
  /// Past this many shapes, the one that has gone unused longest is forgotten.
  static constexpr size_t kMostRecordings = 32;

  /// A recorded program, and how often a step runs it.
  struct Segment {
    std::string name;
    std::vector<Batch> inputs;  ///< The micro-batches that it reads, filled before each run.
    int64_t repeats = 1;
    std::unique_ptr<detail::Executable> executable;
  };

  /// Every rank of `mesh` makes one, and calls its functions in the same order. It asks for the free memory
  /// before it allocates the state, and again before the arena, and throws if either won't fit.
  Trainer(Module& model, const DeviceMesh& mesh, const UpdateRule& rule, LossFunction loss,
          TrainerOptions options = {});

  /// One update. Allocates nothing, once it has seen a batch of this shape.
  StepResult step(const Batch& batch);
  /// The loss alone, without dropout.
  StepResult evaluate(const Batch& batch);

  void set_learning_rate(double lr) { optimizer_.set_learning_rate(lr); }
  /// Errors name their step; a run that resumes says here where it is.
  void set_steps_taken(int64_t steps) { steps_taken_ = steps; }
  /// As in TrainerOptions, from the next step on.
  void set_micro_batch(int64_t samples);
  int64_t micro_batch() const { return options_.micro_batch; }
  /// Without it, steps treat dropout as `evaluate` does.
  void set_dropout(bool enabled);
  /// Makes the next step record again, after a change to the model's code or hooks.
  void forget_programs();
  const Module& model() const { return model_; }
  const Optimizer& optimizer() const { return optimizer_; }
  /// The model's state, the optimizer's and dropout's.
  StateDict state_dict() const;

  /// The number of samples, over all ranks, in each micro-batch of a step on `batch`.
  std::vector<int64_t> micro_batches(const Batch& batch) const;
  /// The programs of a step on batches like this one, recorded if need be but not run.
  const std::vector<Segment>& segments(const Batch& batch);
  /// The memory that all programs so far share for their temporaries.
  size_t arena_bytes() const { return arena_bytes_; }

 private:
  struct Recording {
    Batch example;  ///< Placeholders.
    bool training = false;
    std::shared_ptr<detail::Tally> tally;
    std::vector<Segment> segments;
  };

  const Recording& recording_for(const Batch& batch, bool training);
  Recording record(const Batch& batch, bool training);
  void bind_arena();
  StepResult run(const Batch& batch, bool training);

  Module& model_;
  DeviceMesh mesh_;
  LossFunction loss_;
  TrainerOptions options_;
  Optimizer optimizer_;
  Generator generator_{mesh_, options_.seed};
  std::vector<Named<Parameter>> parameters_ = model_.named_parameters();
  int64_t frozen_ = 0;  ///< How many of them were frozen when the programs were recorded.
  int64_t steps_taken_ = 0;
  size_t arena_bytes_ = 0;
  bool dropout_ = true;
  bool bound_ = false;  ///< Whether every recording has its place in the arena.
  bool ever_bound_ = false;
  std::list<Recording> recordings_;  ///< The last used comes first.
};

}  // namespace weft
