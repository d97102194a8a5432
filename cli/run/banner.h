#pragma once

#include "weft/cli/console.h"
#include "weft/cli/run/progress.h"

namespace weft::cli {

/// Says what a run is about to do, and above all what its user might not expect. `start` is the checkpoint that it goes
/// on from, if any.
void show_banner(Console& console, const RunSetup& setup, const Course& course, const std::optional<Checkpoint>& start);

}  // namespace weft::cli
