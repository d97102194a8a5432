#pragma once

#include "weft/cli/train_options.h"

namespace weft::cli {

/// Fills in the options that the command line left out: first from --config, and then from the run that --out or
/// --resume-from names. Every value goes through the same CLI11 option as if it had been typed. Call it once `command`
/// has been parsed into `options`.
void complete_options(CLI::App& command, TrainOptions& options);

/// An error's message, with a note on each saved option that it speaks of, since the user didn't type those.
std::string with_notes_on_saved_options(std::string message, const TrainOptions& options);

}  // namespace weft::cli
