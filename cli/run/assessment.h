#pragma once

#include "weft/cli/run/health.h"
#include "weft/cli/setup.h"

namespace weft::cli {

/// What the weights of some step are worth.
struct Assessment {
  Standing standing = Standing::good;
  std::string symptom;   ///< Why they aren't good.
  bool in_range = true;  ///< Otherwise they are beyond any doubt, and not worth rescuing.
};

/// Every rank calls this, and gets the same answer. It runs the model on `batch`, since the losses so far can't tell:
/// each is from before its step's update.
Assessment assess_weights(const RunSetup& setup, const DeviceMesh& mesh, RankTrainer& rank, const Health& health,
                          const Batch& batch);

}  // namespace weft::cli
