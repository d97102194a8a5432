#pragma once

#include "weft/cli/train_options.h"

namespace weft::cli {

/// `weft train`.
void train(const TrainOptions& options);

}  // namespace weft::cli
