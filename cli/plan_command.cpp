#include "weft/cli/plan_command.h"

#include "weft/analysis/json.h"
#include "weft/analysis/report.h"
#include "weft/cli/commands.h"
#include "weft/models/parallelize.h"
#include "weft/runtime/bytes.h"
#include "weft/runtime/error.h"
#include "weft/runtime/host.h"
#include "weft/train/io/file.h"

namespace weft::cli {

using namespace detail;

namespace {

std::optional<Hardware> preset_of(const PlanCommandOptions& options) {
  return options.hardware.size() == 1 ? hardware_preset(options.hardware[0]) : std::nullopt;
}

Hardware open_hardware(const PlanCommandOptions& options, DeviceKind device, int ranks) {
  std::optional<Hardware> hardware = preset_of(options);
  if (hardware) {
    check(hardware->device == device, "--hardware {} is a GPU, but --device is cpu.", options.hardware[0]);
  } else {
    for (const std::string& file : options.hardware) {
      check(is_file(file),
            "--hardware takes h100 or a100 alone, or the benchmarks' JSON files, and there is no file {}.", file);
    }
    hardware = measured_hardware(options.hardware, device);
    if (device == DeviceKind::cpu) {
      hardware->devices_per_host = options.devices_per_host.value_or(ranks);
      hardware->memory_bytes = available_memory() / std::min(ranks, hardware->devices_per_host);
    }
  }
  hardware->devices_per_host = options.devices_per_host.value_or(hardware->devices_per_host);
  if (options.memory) hardware->memory_bytes = static_cast<size_t>(*options.memory * 0x1p30);
  if (options.network) hardware->between_hosts.bytes_per_second = *options.network * 1e9;
  return *hardware;
}

std::string describe_work(const RunSetup& setup) {
  return fmt::format("{}: {:.1f}M parameters in {} on {}, {} x {} tokens a step", setup.options.model,
                     static_cast<double>(setup.source.config.parameter_count()) / 1e6, name_of(setup.dtype),
                     setup.launch.device == DeviceKind::cuda ? "cuda" : "cpu", setup.options.batch, setup.options.seq);
}

std::string describe_outlook(const Plan& plan, const Hardware& hardware, const Estimate& estimate, int64_t tokens) {
  std::string text = fmt::format("\nEstimate for {}: {:.3f} s a step, or {:.0f} tokens/s.\n", hardware.name,
                                 estimate.seconds(), static_cast<double>(tokens) / estimate.seconds());
  text += fmt::format("That is {:.3f} s of compute and {:.3f} s of communication that it doesn't hide{}.\n",
                      estimate.compute, estimate.communication,
                      estimate.bubble > 0 ? fmt::format(", with {:.3f} s of bubble", estimate.bubble) : "");
  if (hardware.memory_bytes == 0) return text;
  const bool fits = plan.largest().bytes_with_allowances() <= hardware.memory_bytes;
  return text + fmt::format("It {} in {} for each rank.\n", fits ? "fits" : "does not fit",
                            format_bytes(hardware.memory_bytes));
}

void show_plan(const RunSetup& setup, const PlanCommandOptions& options) {
  const DeviceKind device = *setup.launch.device;
  const Workload workload = dry_workloads(setup)(choice_of(setup));
  if (options.program)
    return fmt::print("{}", list_programs(plan_rank(setup.mesh, *options.program, workload, {device})));

  std::optional<Hardware> hardware;
  if (!options.hardware.empty()) hardware = open_hardware(options, device, rank_count(setup.mesh));
  const Plan plan = plan_step(setup.mesh, workload, {{device}});
  std::optional<Estimate> estimate;
  if (hardware && plan.problem.empty()) estimate = estimate_step(plan, *hardware);

  if (options.json) {
    fmt::print("{}", to_json(plan, estimate));
  } else {
    fmt::print("{}, mesh {}\n\n{}", describe_work(setup), to_string(setup.mesh), to_string(plan));
    if (estimate)
      fmt::print("{}", describe_outlook(plan, *hardware, *estimate, setup.options.batch * setup.options.seq));
  }
  if (!plan.problem.empty()) throw Exit(1, plan.problem);
}

std::string train_command(const RunSetup& setup, const PlanCommandOptions& options, const Choice& choice) {
  std::string command = "weft train";
  for (const std::vector<std::string>& words : options.typed) {
    command += " " + words[0];
    for (size_t i = 1; i < words.size(); ++i) command += " " + shell_word(words[i]);
  }
  if (setup.data.empty()) command += " --data FILE";
  return fmt::format("{} --device {} {}", command, setup.launch.device == DeviceKind::cuda ? "cuda" : "cpu",
                     options_for(choice));
}

void show_search(const RunSetup& setup, const PlanCommandOptions& options) {
  const Hardware hardware = open_hardware(options, *setup.launch.device, options.devices);
  check(hardware.memory_bytes > 0, "the benchmarks don't tell how much memory a GPU has; give --memory in GiB.");
  const int per_host = std::min(options.devices, hardware.devices_per_host);
  const std::vector<Candidate> candidates =
      search(dry_workloads(setup), list_meshes(options.devices, per_host), setup.options.batch, hardware);
  check(!candidates.empty(),
        "{} fits on no mesh of {} devices with {} each, even one sequence at a time with --recompute block. Use more "
        "devices, or a shorter --seq.",
        setup.options.model, options.devices, format_bytes(hardware.memory_bytes));

  const std::string command = train_command(setup, options, candidates[0].choice);
  if (options.json) return fmt::print("{}", to_json(candidates, command));
  fmt::print("{}\n{} choices fit on {} devices of {}, {} on each host. Times are estimates for {}.\n\n{}\n",
             describe_work(setup), candidates.size(), options.devices, format_bytes(hardware.memory_bytes), per_host,
             hardware.name, list_candidates(candidates, options.top, setup.options.batch * setup.options.seq));
  if (per_host == options.devices) return fmt::print("To run the first:\n\n  {}\n", command);
  fmt::print("To run the first, start this once for each device, with srun, torchrun or `weft launch`:\n\n  {}\n",
             command);
}

}  // namespace

void plan(TrainOptions train, const PlanCommandOptions& given) {
  PlanCommandOptions options = given;
  if (options.hardware.empty() && options.devices > 0) {
    check(train.device != DeviceKind::cpu,
          "a search on CPUs needs their rates; give --hardware the JSON files of kernels_bench and collectives_bench.");
    options.hardware = {"h100"};
  }
  check(!options.hardware.empty() || !(options.memory || options.network || options.devices_per_host),
        "--memory, --network and --devices-per-host describe --hardware; name it too.");
  if (const auto preset = preset_of(options); preset && !train.device) train.device = preset->device;
  const RunSetup setup(std::move(train));
  options.devices > 0 ? show_search(setup, options) : show_plan(setup, options);
}

Choice choice_of(const RunSetup& setup) {
  return {setup.mesh, setup.options.batch, setup.options.micro_batch, setup.options.recompute};
}

std::function<Workload(const Choice&)> dry_workloads(RunSetup setup) {
  setup.source = {.config = setup.source.config};
  setup.data = setup.validation = {};
  return [bare = std::move(setup)](const Choice& choice) -> Workload {
    RunSetup chosen = bare;
    chosen.mesh = choice.mesh;
    chosen.options.batch = choice.batch;
    chosen.options.micro_batch = choice.micro_batch;
    chosen.options.recompute = choice.recompute;
    return [chosen](const DeviceMesh& mesh, const StepFunction& step) {
      RankTrainer rank(chosen, mesh);
      step(rank.trainer, chosen.blank_batch(data_mesh(mesh)));
    };
  };
}

std::string options_for(const Choice& choice) {
  return fmt::format("--mesh {} --micro-batch {} --recompute {}", to_string(choice.mesh), choice.micro_batch,
                     name_of(choice.recompute));
}

}  // namespace weft::cli
