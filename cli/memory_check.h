#pragma once

#include "weft/cli/setup.h"

namespace weft::cli {

/// Every rank calls this before it allocates, and plans its own step. If the ranks of any GPU or host need more than it
/// has free, all throw an error that gives both figures and options that would fit.
void check_run_fits(const RunSetup& setup, const DeviceMesh& mesh);

}  // namespace weft::cli
