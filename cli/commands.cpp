#include "weft/cli/commands.h"

#include <cctype>
#include <cmath>
#include <cstdlib>

#include "weft/cli/launcher/supervisor.h"
#include "weft/cli/options/declare.h"
#include "weft/cli/options/layers.h"
#include "weft/cli/plan_command.h"
#include "weft/cli/run/exports.h"
#include "weft/cli/train.h"
#include "weft/cli/verify_command.h"
#include "weft/launch/membership.h"
#include "weft/runtime/error.h"

namespace weft::cli {

using namespace detail;

namespace {

/// "2e9", "500M", "300B" or "15T".
std::optional<double> parse_token_count(const std::string& text) {
  char* unit = nullptr;
  double count = std::strtod(text.c_str(), &unit);
  if (const size_t power = std::string_view("KMBT").find(static_cast<char>(std::toupper(*unit))); power < 4) {
    count *= std::pow(1000, power + 1);
    ++unit;
  }
  check(*unit == '\0' && count >= 1 && count <= 1e18,
        "\"{}\" is not a number of tokens, such as 2e9, 500M, 300B or 15T.", text);
  return count;
}

void add_planning(CLI::App& command, PlanCommandOptions& options) {
  CLI::Option* json = command.add_flag("--json", options.json, "Print JSON");
  CLI::Option* program = add_integer(command, "--program", options.program, 0, kMaxMeshRanks,
                                     "Print the instructions of this rank instead");
  add_files(command, "--hardware", options.hardware,
            "For an estimate: " + hardware_preset_names() + ", or the benchmarks' JSON")
      ->type_name("NAME");
  add_integer(command, "--devices-per-host", options.devices_per_host, 1, 1024, "GPUs on each host (8)");
  add_real(command, "--memory", options.memory, 1e-6, 1e6, "GiB for each device (that of the hardware)");
  add_real(command, "--network", options.network, 1e-6, 1e6,
           "GB/s between hosts for each device (that of the hardware)");
  add_parsed(command, "--tokens", options.tokens, parse_token_count,
             "Estimate the time for so many, such as 300B (those of --steps, or 1B)")
      ->type_name("N");
  CLI::Option* devices = add_integer(command, "--devices", options.devices, 1, kMaxMeshRanks,
                                     "Search the meshes of so many devices (of h100)");
  add_integer(command, "--top", options.top, 1, 1000, "How many choices to list (10)")->needs(devices);
  program->excludes(json);
  for (const char* chosen : {"--mesh", "--micro-batch", "--recompute", "--program"}) devices->excludes(chosen);
}

/// Those of `options` that were given, each as its name and its values.
std::vector<std::vector<std::string>> typed(const std::vector<CLI::Option*>& options) {
  std::vector<std::vector<std::string>> lists;
  for (const CLI::Option* option : options) {
    if (option->count() == 0 || option->get_name() == "--device") continue;
    std::vector<std::string>& words = lists.emplace_back(1, option->get_name());
    if (option->get_expected_min() > 0) std::ranges::copy(option->reduced_results(), std::back_inserter(words));
  }
  return lists;
}

}  // namespace

std::string as_sentence(const std::string& text) {
  return text.ends_with('.') || text.ends_with('?') ? text : text + ".";
}

void add_train_command(CLI::App& app) {
  CLI::App& command = *app.add_subcommand("train", "Train a language model on a mesh of devices");
  const auto options = std::make_shared<TrainOptions>();
  add_train_options(command, *options);
  command.callback([&command, options] {
    complete_options(command, *options);
    process::Membership::join(process::Seconds(options->timeout));
    try {
      train(*options);
    } catch (const Error& error) {
      throw Exit(kFailure, with_notes_on_saved_options(error.what(), *options));
    }
  });
}

void add_launch_command(CLI::App& app, std::vector<std::string> program) {
  CLI::App& command =
      *app.add_subcommand("launch", "Start a process for each rank: weft launch [OPTIONS] -- COMMAND...");
  const auto options = std::make_shared<process::SupervisorOptions>();
  add_integer(command, "--nproc-per-node", options->processes, 1, 256, "Ranks on this host")->required();
  add_integer(command, "--nnodes", options->nodes, 1, 4096, "Hosts, each running this command (1)");
  add_integer(command, "--node-rank", options->node_rank, 0, 4095, "Which of them this is (0)");
  command.add_option("--master-addr", options->master_address, "The name or address of host 0");
  add_integer(command, "--master-port", options->master_port, 1, 65535, "Its port (29500; on one host, any free one)");
  command.add_option("--job-id", options->job_id, "The same on all hosts; ranks with another are turned away");
  add_integer(command, "--max-restarts", options->max_restarts, 0, 1'000'000,
              "Times to start again after a failure (0)");
  add_real(command, "--timeout", options->timeout_seconds, 0.001, 1e7,
           "Seconds for ranks to obey a signal, and for other hosts to finish (600)");
  options->command = std::move(program);
  command.allow_extras(options->command.empty())->callback([options] {
    if (options->command.empty()) throw CLI::RequiredError("A command, after --,");
    if (const int status = process::supervise(*options); status != 0) throw Exit(status, "");
  });
}

void add_plan_command(CLI::App& app) {
  CLI::App& command =
      *app.add_subcommand("plan", "Show a run's memory and traffic without running it, or search for a mesh");
  const auto train = std::make_shared<TrainOptions>();
  const auto options = std::make_shared<PlanCommandOptions>();
  add_train_options(command, *train);
  const std::vector<CLI::Option*> of_train = command.get_options();
  command.option_defaults()->group("Planning");
  add_planning(command, *options);
  command.callback([=, &command] {
    options->typed = typed(of_train);
    complete_options(command, *train);
    plan(*train, *options);
  });
}

void add_verify_command(CLI::App& app) {
  CLI::App& command = *app.add_subcommand("verify", "Compare a step on the mesh with one on a single device");
  const auto train = std::make_shared<TrainOptions>();
  const auto tolerance = std::make_shared<std::optional<double>>();
  add_train_options(command, *train);
  command.option_defaults()->group("Verifying");
  add_real(command, "--tolerance", *tolerance, 0, 1, "The share of a tensor's norm that it may differ by (rounding's)");
  command.callback([=, &command] {
    complete_options(command, *train);
    process::Membership::join(process::Seconds(train->timeout));
    verify(*train, *tolerance);
  });
}

void add_export_command(CLI::App& app) {
  CLI::App& command = *app.add_subcommand("export", "Write a checkpoint as a Hugging Face folder");
  const auto options = std::make_shared<ExportCommandOptions>();
  add_path(command, "checkpoint", options->checkpoint, "DIR", "A run's --out, or one step in it")->required();
  add_path(command, "folder", options->folder, "DIR", "Where to write")->required();
  add_dtype(command, options->dtype, "The type of the weights (the one that the run computed in)");
  command.add_flag("--overwrite", options->overwrite, "Replace another run's export");
  command.add_flag("--merge", options->merge, "Write adapters merged into the whole model, and not as a PEFT folder");
  add_path(command, "--model", options->model, "DIR",
           "The base of a run that trained part of a model, if it has moved");
  command.callback([options] { export_checkpoint(*options); });
}

}  // namespace weft::cli
