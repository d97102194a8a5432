#pragma once

#include "weft/cli/console.h"
#include "weft/cli/run/interruptions.h"
#include "weft/cli/run/record.h"
#include "weft/cli/setup.h"

namespace weft::cli {

/// Reads every held-out token, so that a bad one is found before training. It takes far less time than scoring them.
void check_validation_tokens(const RunSetup& setup);

/// Scores each named validation set and all sets together, shows the scores and adds them to `record`. It adds nothing
/// if the run is interrupted meanwhile.
void validate(const RunSetup& setup, const DeviceMesh& mesh, Trainer& trainer, Interruptions& interruptions,
              Console& console, Record& record);

}  // namespace weft::cli
