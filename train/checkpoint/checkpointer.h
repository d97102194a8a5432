#pragma once

#include <memory>

#include "weft/train/checkpoint/checkpoint.h"
#include "weft/train/checkpoint/state.h"
#include "weft/train/shared_error.h"

namespace weft {

/// Each checkpoint records the policy that it was saved under, and no later job prunes it by another.
struct CheckpointOptions {
  int keep = 2;            ///< How many of the newest checkpoints stay; 0 for all.
  StringMap attachments;   ///< Files to put in every checkpoint, by name: a model's config, say.
  int64_t keep_every = 0;  ///< If positive, checkpoints at multiples of this step are never pruned.
};

/// Saves a job's state into a folder that it holds for as long as it lives. Every rank of the mesh makes one, and
/// calls its functions in the same order.
///
///     Checkpointer checkpoints(mesh, "run");
///     if (const auto saved = checkpoints.latest()) {
///       load_state(saved->tensors(), trainer.state_dict());
///     }
///     ...
///     checkpoints.save(step, trainer.state_dict());
///     ...
///     checkpoints.wait();
class Checkpointer {
 public:
  Checkpointer(const DeviceMesh& mesh, const std::string& folder, CheckpointOptions options = {});
  /// Finishes a save in progress if it can, but only `wait` reports a failure.
  ~Checkpointer();

  /// The newest checkpoint whose files match their checksums. Rank 0's `report` hears of those passed over, which the
  /// next save sets aside. Nothing if the folder has none, and an error if all are damaged.
  std::optional<Checkpoint> latest(const DamageReport& report = {});

  /// Waits for the save before, copies this rank's shards to host memory, and returns; they are written and committed
  /// in the background. `step` must be later than any in the folder. Rank 0's `attributes` go into the manifest.
  void save(int64_t step, const StateDict& state, StringMap attributes = {}, Standing standing = Standing::good);
  /// Returns once the last save is committed, or throws the reason why it wasn't. Here and in `save`, a failure of the
  /// disk is a SharedError, after which the job may go on and save again.
  void wait();
  /// Whether this rank's part of the last save has already failed. It neither waits nor involves other ranks.
  bool has_failed() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace weft
