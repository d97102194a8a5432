#pragma once

#include <stdexcept>
#include <string>
#include <vector>

namespace CLI {
class App;
}

// Each function adds a subcommand, whose callback does the work and throws to fail.

namespace weft::cli {

/// Exit statuses. The last is EX_TEMPFAIL: the work isn't done, and the same command will go on with it.
inline constexpr int kFailure = 1, kBadUsage = 2, kStopped = 75;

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

/// The text with a full stop at its end, unless it has one.
std::string as_sentence(const std::string& text);

}  // namespace weft::cli
