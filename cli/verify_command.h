#pragma once

#include "weft/cli/train_options.h"

namespace weft::cli {

/// `weft verify`.
void verify(const TrainOptions& options, std::optional<double> tolerance);

}  // namespace weft::cli
