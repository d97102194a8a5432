#include "weft/cli/plan_command.h"

#include "weft/analysis/json.h"
#include "weft/analysis/report.h"
#include "weft/cli/advice.h"
#include "weft/cli/commands.h"
#include "weft/mesh/axis_roles.h"
#include "weft/models/parallelize.h"
#include "weft/runtime/bytes.h"
#include "weft/runtime/error.h"
#include "weft/runtime/host.h"
#include "weft/runtime/words.h"
#include "weft/train/checkpoint/checkpoint.h"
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
      check(is_file(file), "--hardware takes one of {}, or the benchmarks' JSON files, and there is no file {}.",
            hardware_preset_names(), file);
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
  const ModelConfig& model = setup.source.config;
  const auto millions = [](int64_t count) { return fmt::format("{:.1f}M", static_cast<double>(count) / 1e6); };
  return fmt::format("{}: {} parameters{} in {} on {}, {} x {} tokens a step", setup.options.model,
                     millions(model.parameter_count()),
                     model.experts > 0 ? fmt::format(" ({} active)", millions(model.active_parameter_count())) : "",
                     setup.describe_types(), setup.launch.device == DeviceKind::cuda ? "cuda" : "cpu",
                     setup.options.batch, setup.options.seq);
}

StepWork work_of(const RunSetup& setup, const PlanCommandOptions& options, const Hardware& hardware, int devices) {
  constexpr double kUsualTokens = 1e9;
  const int64_t tokens = setup.options.batch * setup.options.seq;
  const double peak = devices * (setup.dtype == DType::bf16 ? hardware.bf16 : hardware.f32).peak;
  const double flops = static_cast<double>(tokens) *
                       (setup.source.config.flops_per_token(setup.options.seq) + setup.tuning.extra_flops_per_token);
  const double in_steps = static_cast<double>(tokens) * static_cast<double>(setup.options.steps.value_or(0));
  return {tokens, peak > 0 ? flops / peak : 0, options.tokens.value_or(in_steps > 0 ? in_steps : kUsualTokens)};
}

std::string describe_fit(const RunSetup& setup, const Plan& plan, const Hardware& hardware) {
  if (hardware.memory_bytes == 0) return {};
  const std::string room = format_bytes(hardware.memory_bytes);
  const RankPlan& largest = *std::ranges::max_element(plan.recorded, {}, &RankPlan::bytes_with_allowances);
  if (largest.bytes_with_allowances() <= hardware.memory_bytes)
    return fmt::format("It fits in {} for each rank.\n", room);
  return fmt::format("It does not fit in {} for each rank.\n{}\n", room, advise(setup, hardware, largest.memory));
}

/// A plan needs only the model's shape, so it opens no weights, tokenizer or data, and none of them need exist.
RunSetup setup_of_shape(const TrainOptions& given) {
  TrainOptions options = given;
  options.data = options.validation = {};
  options.tokenizer.clear();
  options.chat_template.clear();
  const std::string config = options.model + "/" + kConfigFile;
  if (options.model_checkpoint.empty() && is_checkpoint(options.model)) {
    options.model_checkpoint = options.model;  // That way its manifest is read, but its shards are not verified.
  } else if (is_file(config)) {
    options.model = config;
  }
  RunSetup setup(std::move(options));
  setup.options.model = given.model;
  setup.options.data = given.data;
  // A shape stands for a trained model, whose files would have the frozen weights.
  if (setup.tuning.is_partial() && setup.options.model_checkpoint.empty()) setup.tuning.base = given.model;
  return setup;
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
  const StepWork work = hardware ? work_of(setup, options, *hardware, rank_count(setup.mesh)) : StepWork{};

  if (options.json) {
    fmt::print("{}", to_json(plan, estimate, work));
  } else {
    fmt::print("{}, mesh {}\n\n{}", describe_work(setup), to_string(setup.mesh), to_string(plan));
    if (estimate)
      fmt::print("\n{}{}", describe_estimate(*estimate, *hardware, work), describe_fit(setup, plan, *hardware));
  }
  if (!plan.problem.empty()) throw Exit(1, plan.problem);
}

std::string train_command(const RunSetup& setup, const PlanCommandOptions& options, const Choice& choice) {
  std::string command = "weft train";
  for (const std::vector<std::string>& words : options.typed) {
    command += " " + words[0];
    for (size_t i = 1; i < words.size(); ++i) command += " " + shell_word(words[i]);
  }
  if (!setup.options.values.contains("seq")) command += fmt::format(" --seq {}", setup.options.seq);
  if (setup.options.data.empty()) command += " --data FILE";
  return fmt::format("{} --device {} {}", command, setup.launch.device == DeviceKind::cuda ? "cuda" : "cpu",
                     options_for(choice));
}

void show_search(const RunSetup& setup, const PlanCommandOptions& options) {
  const Hardware hardware = open_hardware(options, *setup.launch.device, options.devices);
  check(hardware.memory_bytes > 0, "the benchmarks don't tell how much memory a GPU has; give --memory in GiB.");
  const int per_host = std::min(options.devices, hardware.devices_per_host);
  const std::vector<Candidate> candidates =
      search(dry_workloads(setup), list_meshes(options.devices, per_host, shape_of_job(setup)), setup.options.batch,
             hardware, setup.options.pipeline);
  if (candidates.empty()) {
    RunSetup leanest = setup;
    leanest.mesh = {{kShardAxis, options.devices}};
    const Workload workload = dry_workloads(setup)({leanest.mesh, setup.options.batch, 1, Recompute::block});
    fail("{} fits on no mesh of {} with {} each.\n{}", setup.options.model, counted(options.devices, "device"),
         format_bytes(hardware.memory_bytes),
         advise(leanest, hardware, plan_rank(leanest.mesh, 0, workload, {hardware.device}).memory));
  }

  const StepWork work = work_of(setup, options, hardware, options.devices);
  const std::string command = train_command(setup, options, candidates[0].choice);
  if (options.json) return fmt::print("{}", to_json(candidates, command, work));
  fmt::print("{}\n{} {} on {} of {}, {} on each host. Times are estimates for {}.\n\n{}\n", describe_work(setup),
             counted(std::ssize(candidates), "choice"), candidates.size() == 1 ? "fits" : "fit",
             counted(options.devices, "device"), format_bytes(hardware.memory_bytes), per_host, hardware.name,
             list_candidates(candidates, options.top, work));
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
  check(!options.hardware.empty() || !(options.memory || options.network || options.devices_per_host || options.tokens),
        "--memory, --network, --devices-per-host and --tokens are for an estimate; name its --hardware too.");
  if (const auto preset = preset_of(options); preset && !train.device) train.device = preset->device;
  const RunSetup setup = setup_of_shape(train);
  if (!train.data.empty() && !train.values.contains("seq")) {
    fmt::print(stderr,
               "warning: a plan doesn't read --data, so it is for --seq {}. A run on conversations or other examples "
               "chooses its own, unless you give one.\n",
               setup.options.seq);
  }
  options.devices > 0 ? show_search(setup, options) : show_plan(setup, options);
}

JobShape shape_of_job(const RunSetup& setup) {
  return {.batch = setup.options.batch, .seq = setup.options.seq, .experts = setup.source.config.experts};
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
