#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <csignal>

#include "weft/cli/commands.h"

namespace {

constexpr int kFailure = 1, kBadUsage = 2;

int complain(int status, const char* message) {
  if (*message != '\0') std::fprintf(stderr, "weft: %s\n", message);
  return status;
}

int run(int argc, char** argv) {
  CLI::App app("Trains transformers sharded over a mesh of devices.", "weft");
  app.set_version_flag("--version", "weft " WEFT_VERSION);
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
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    const std::string command = app.get_subcommands().empty() ? "" : app.get_subcommands()[0]->get_name() + " ";
    return complain(kBadUsage, fmt::format("{}. See `weft {}--help`.", error.what(), command).c_str());
  }
  if (!app.get_subcommands().empty()) return 0;
  std::fputs(app.help().c_str(), stderr);
  return kBadUsage;
}

}  // namespace

int main(int argc, char** argv) {
  // A write past the limit on file sizes then fails like any other, with a message.
  std::signal(SIGXFSZ, SIG_IGN);
  try {
    return run(argc, argv);
  } catch (const weft::cli::Exit& exit) {
    return complain(exit.status, exit.what());
  } catch (const std::bad_alloc&) {
    return complain(kFailure, "the host is out of memory; use a smaller batch or model, or more machines.");
  } catch (const std::exception& error) {
    return complain(kFailure, error.what());
  }
}
