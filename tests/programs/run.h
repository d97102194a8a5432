#pragma once

#include "tests/programs/outcome.h"
#include "tests/programs/program.h"

namespace weft::programs {

/// What one rank saw on the program's mesh.
struct RankOutcomes {
  Outcome recorded;  ///< From a Trainer.
  Outcome eager;     ///< From a loop of its own, with no micro-batches and no pipeline.
};

/// An eager loop with no parallel plan. Each fresh weight is first moved by up to `nudge` of its size.
Outcome run_on_one_device(const Program& program, float nudge = 0);

/// Calls `report` on each rank: on its thread, or under a launcher for this process alone.
void run_on_mesh(const Program& program, const std::function<void(int rank, RankOutcomes)>& report);

}  // namespace weft::programs
