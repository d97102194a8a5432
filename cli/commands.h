#pragma once

#include <stdexcept>

#include "weft/cli/train_options.h"

namespace CLI {
class App;
}

// Each function adds a subcommand, whose callback does the work and throws to fail.

namespace weft::cli {

/// Ends the program with `status`, after printing the message unless it is empty.
struct Exit : std::runtime_error {
  Exit(int status, const std::string& message) : std::runtime_error(message), status(status) {}
  int status;
};

void add_train_command(CLI::App& app);
/// `program` is what follows "--". CLI11 must not see it, since it would take "[a,b]" for a list.
void add_launch_command(CLI::App& app, std::vector<std::string> program);
void add_plan_command(CLI::App& app);
void add_verify_command(CLI::App& app);
void add_export_command(CLI::App& app);

/// For every command that takes the options of `train`. `options` must outlive the parsing.
void add_train_options(CLI::App& command, TrainOptions& options);

}  // namespace weft::cli
