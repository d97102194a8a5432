#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <optional>

#include "weft/cli/commands.h"
#include "weft/cli/options/suggest.h"
#include "weft/cli/stop_signals.h"
#include "weft/launch/membership.h"
#include "weft/summary.h"

namespace {

using weft::cli::kBadUsage;
using weft::cli::kFailure;

/// A standard stream that is closed would give its number to the first file that is opened, and that file would get
/// what is printed. Writing to the stand-in fails, as it would have.
void plug_closed_streams() {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDONLY);
  }
}

/// If the command line has a word that means nothing, what to say about it.
std::optional<std::string> describe_stray_word(const CLI::App& app) {
  const CLI::App& command = app.get_subcommands().empty() ? app : *app.get_subcommands()[0];
  const std::vector<std::string> stray = command.remaining();
  if (stray.empty()) return std::nullopt;
  const auto option = std::ranges::find_if(stray, [](const std::string& word) { return word.starts_with('-'); });
  std::vector<std::string> known;
  if (option != stray.end()) {
    for (const CLI::Option* other : command.get_options()) known.push_back(other->get_name());
    return fmt::format("there is no option {}{}", *option, weft::cli::suggestion(*option, known));
  }
  if (&command != &app) return std::nullopt;
  for (const CLI::App* other : app.get_subcommands({})) known.push_back(other->get_name());
  return fmt::format("there is no command {}{}", stray[0], weft::cli::suggestion(stray[0], known));
}

int complain(int status, const char* message) {
  // A run that a signal has stopped doesn't wait for a reader that has stalled.
  pollfd errors{.fd = STDERR_FILENO, .events = POLLOUT};
  if (weft::cli::stop_requested() && poll(&errors, 1, 1000) == 0) return status;
  if (*message != '\0') std::fprintf(stderr, "weft: %s\n", message);
  return status;
}

int check_printed() {
  if (std::fflush(stdout) == 0 && std::ferror(stdout) == 0) return 0;
  return complain(kFailure, "cannot write to standard output; check that it is open, and that its disk has room.");
}

int run(int argc, char** argv) {
  CLI::App app("Trains transformers sharded over a mesh of devices.", "weft");
  app.set_version_flag("--version", kBuildSummary);
  app.require_subcommand(0, 1);
  weft::cli::add_train_command(app);
  char** const end = argv + argc;
  if (argc > 1 && argv[1] == std::string_view("launch")) argc = std::find(argv, end, std::string_view("--")) - argv;
  weft::cli::add_launch_command(app, {std::min(argv + argc + 1, end), end});
  weft::cli::add_plan_command(app);
  weft::cli::add_verify_command(app);
  weft::cli::add_export_command(app);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return check_printed();
  } catch (const CLI::ParseError& error) {
    const std::string command = app.get_subcommands().empty() ? "" : app.get_subcommands()[0]->get_name() + " ";
    const std::string cause = describe_stray_word(app).value_or(weft::cli::as_sentence(error.what()));
    throw weft::cli::Exit(kBadUsage, fmt::format("{} See `weft {}--help`.", cause, command));
  }
  if (app.get_subcommands().empty()) {
    std::fputs(app.help().c_str(), stderr);
    return kBadUsage;
  }
  // The results of a run are its files, and those of the other commands are what they print.
  return app.got_subcommand("train") || app.got_subcommand("launch") ? 0 : check_printed();
}

/// Whether a launcher may have started this command once for each rank. A misspelt one counts.
bool may_be_a_rank(int argc, char** argv) {
  const std::string_view command = argc > 1 ? argv[1] : "";
  return command != "launch" && command != "plan" && command != "export";
}

}  // namespace

int main(int argc, char** argv) {
  plug_closed_streams();
  // A write past the limit on file sizes then fails like any other, with a message.
  std::signal(SIGXFSZ, SIG_IGN);
  std::optional<weft::detail::process::Membership> membership;
  if (may_be_a_rank(argc, argv)) membership.emplace();
  const auto end_with = [&](int status, const char* message) {
    if (!membership) return complain(status, message);
    membership->report(message, status, [&](const std::string& text) { complain(status, text.c_str()); });
    return status;
  };
  try {
    return run(argc, argv);
  } catch (const weft::cli::Exit& exit) {
    return end_with(exit.status, exit.what());
  } catch (const std::bad_alloc&) {
    return end_with(kFailure, "the host is out of memory; use a smaller batch or model, or more machines.");
  } catch (const std::exception& error) {
    return end_with(kFailure, error.what());
  }
}
