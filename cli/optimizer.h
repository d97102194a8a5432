#pragma once

#include "weft/cli/setup.h"

// What --optimizer and its settings come to.

namespace weft::cli {

/// AdamW, which takes every parameter that no group does.
UpdateRule main_rule(const RunSetup& setup);

/// `model` must have its adapters and its frozen weights already.
OptimizerOptions optimizer_options(const RunSetup& setup, const LanguageModel& model);

/// The bytes of the optimizer's state, over all ranks.
int64_t optimizer_bytes(const RunSetup& setup);

}  // namespace weft::cli
