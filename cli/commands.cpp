#include "weft/cli/commands.h"

#include <CLI/CLI.hpp>
#include <charconv>

#include "weft/cli/checkpoints.h"
#include "weft/cli/launcher/supervisor.h"
#include "weft/cli/plan_command.h"
#include "weft/cli/train.h"
#include "weft/cli/verify_command.h"
#include "weft/models/presets.h"

namespace weft::cli {
namespace {

constexpr int64_t kMostSteps = 1'000'000'000, kMostSequences = 1 << 24;

/// Unlike CLI::Range, it refuses NaN, and keeps 010 from being read as octal.
template <class Number>
CLI::Validator from_to(Number least, Number most) {
  const auto check = [=](std::string& text) {
    Number value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc{} || *end != '\0' || !(value >= least) || value > most) {
      return fmt::format("{} is not a {}number from {} to {}", text, std::is_integral_v<Number> ? "whole " : "", least,
                         most);
    }
    text = fmt::format("{}", value);
    return std::string();
  };
  return {check, ""};
}

template <class Value, class Target>
CLI::Option* add_choice(CLI::App& command, const std::string& name, Target& target,
                        const std::vector<std::pair<std::string, Value>>& choices, const std::string& help) {
  std::vector<std::string> names;
  names.reserve(choices.size());
  for (const auto& choice : choices) names.push_back(choice.first);
  const auto assign = [&target, choices](const std::string& given) {
    for (const auto& [text, value] : choices) {
      if (text == given) target = value;
    }
  };
  return command.add_option_function<std::string>(name, assign, help)
      ->check(CLI::IsMember(names).description(""))
      ->type_name(CLI::detail::join(names, "|"));
}

void add_dtype(CLI::App& command, std::optional<DType>& dtype, const std::string& help) {
  add_choice<DType>(command, "--dtype", dtype, {{"f32", DType::f32}, {"bf16", DType::bf16}}, help);
}

CLI::Option* add_files(CLI::App& command, const std::string& name, std::vector<std::string>& files,
                       const std::string& help) {
  return command.add_option(name, files, help)->type_name("FILE")->take_all();
}

template <class Target>
CLI::Option* add_integer(CLI::App& command, const std::string& name, Target& target, uint64_t least, uint64_t most,
                         const std::string& help) {
  return command.add_option(name, target, help)->transform(from_to(least, most))->type_name("N");
}

template <class Target>
CLI::Option* add_real(CLI::App& command, const std::string& name, Target& target, double least, double most,
                      const std::string& help) {
  return command.add_option(name, target, help)->check(from_to(least, most))->type_name("X");
}

CLI::Option* add_path(CLI::App& command, const std::string& name, std::string& path, const char* kind,
                      const std::string& help) {
  // An unset shell variable mustn't quietly turn saving off.
  const auto not_empty = [](const std::string& text) { return std::string(text.empty() ? "the name is empty" : ""); };
  return command.add_option(name, path, help)->type_name(kind)->check(not_empty);
}

void add_model_and_data(CLI::App& command, TrainOptions& options) {
  add_path(command, "--model", options.model, "NAME",
           "A Hugging Face folder; or for fresh weights a config.json or one of:\n" + preset_names())
      ->required();
  add_files(command, "--data", options.data, "Token files (llm.c, Megatron, .npy), or text to read as bytes");
  add_choice<int>(command, "--token-bits", options.token_bits, {{"16", 16}, {"32", 32}},
                  "The width of the tokens in files that have no header");
  add_integer(command, "--batch", options.batch, 1, kMostSequences, "Sequences in a step, over all ranks (8)");
  add_integer(command, "--seq", options.seq, 1, kMostSequences, "Tokens in a sequence (256)");
  add_integer(command, "--steps", options.steps, 0, kMostSteps, "The step to end at (one pass over the data)");
  add_integer(command, "--seed", options.seed, 0, UINT64_MAX, "For fresh weights and the order of the data (0)");
  command.add_flag("--no-shuffle", options.no_shuffle, "Take the samples in the order of the files");
}

void add_parallelism(CLI::App& command, TrainOptions& options) {
  command.add_option("--mesh", options.mesh, "Such as dp=2,tp=2, with the axes pp, replicate (DDP), dp (FSDP) and tp");
  add_choice<DeviceKind>(command, "--device", options.device, {{"cpu", DeviceKind::cpu}, {"cuda", DeviceKind::cuda}},
                         "Where to compute (cuda if there is a GPU)");
  add_dtype(command, options.dtype, "The compute type (bf16 on cuda, f32 on cpu)");
  add_integer(command, "--micro-batch", options.micro_batch, 1, kMostSequences,
              "Sequences that a rank takes at a time (all of its share)");
  add_choice<Recompute>(command, "--recompute", options.recompute,
                        {{"none", Recompute::none}, {"cheap", Recompute::cheap}, {"block", Recompute::block}},
                        "Activations to compute again in backward (none)");
  command.add_flag("--no-reshard", options.no_reshard, "Keep gathered weights from forward to backward");
  command.add_flag("--reduce-once", options.reduce_once, "Reduce gradients once a step, not after each micro-batch");
  add_choice<AsyncTp>(command, "--async-tp", options.async_tp,
                      {{"auto", AsyncTp::automatic}, {"on", AsyncTp::always}, {"off", AsyncTp::never}},
                      "Overlap tp's collectives with their GEMMs, piece by piece (auto)");
  add_choice<PipelineSchedule>(
      command, "--pipeline", options.pipeline,
      {{"1f1b", PipelineSchedule::one_forward_one_backward}, {"gpipe", PipelineSchedule::gpipe}},
      "The order of micro-batches over pp (1f1b)");
  command.add_option("--cuts", options.cuts, "Where each later stage begins, such as layers.4 (balanced by cost)")
      ->type_name("MODULE")
      ->take_all();
  add_integer(command, "--threads", options.kernels.threads, 1, 1024,
              "CPU threads for each rank (the cores, shared out)");
  add_choice<LinearKernels>(
      command, "--linear", options.kernels.linear,
      {{"auto", LinearKernels::automatic}, {"custom", LinearKernels::custom}, {"cublas", LinearKernels::cublas}},
      "On CUDA, whose kernels run the linear layers (auto)");
  command.add_flag("--deterministic", options.kernels.deterministic, "On CUDA, the same bits from every run");
  command.add_flag("!--no-cudnn", options.kernels.cudnn, "On CUDA, our own attention rather than cuDNN's");
  command.add_flag("!--no-self-check", options.kernels.self_check, "On CUDA, use kernels without checking them first");
  add_real(command, "--timeout", options.timeout, 0.001, 1e7, "Seconds that a rank waits for the others (600)");
}

void add_optimizer(CLI::App& command, TrainOptions& options) {
  using Kind = LearningRateSchedule::Kind;
  add_real(command, "--lr", options.lr, 0, 1e30, "The peak learning rate (6e-4 for fresh weights, else 2e-5)");
  add_integer(command, "--warmup", options.warmup, 0, kMostSteps, "Steps in which the rate climbs to its peak (20)");
  add_choice<Kind>(command, "--schedule", options.schedule, {{"constant", Kind::constant}, {"cosine", Kind::cosine}},
                   "What it does then (cosine, down to a tenth)");
  add_integer(command, "--decay-steps", options.decay_steps, 1, kMostSteps, "The step where the cosine ends (--steps)");
  add_real(command, "--weight-decay", options.weight_decay, 0, 1e6, "On tensors of two or more dimensions (0.1)");
  add_real(command, "--clip", options.clip, 0, INFINITY, "The largest global gradient norm; 0 for no limit (1)");
}

void add_outputs(CLI::App& command, TrainOptions& options) {
  CLI::Option* validation = add_files(command, "--validation", options.validation, "Held-out data, scored at the end");
  add_integer(command, "--validate-every", options.validate_every, 0, kMostSteps, "Also score it every so many steps")
      ->needs(validation);
  add_path(command, "--metrics", options.metrics, "FILE", "Write a line of JSON for each step");
  add_path(command, "--trace", options.trace, "FILE", "Write a timeline of a few steps, for Perfetto");
  command.add_flag("--profile", options.profile, "End with a table of where those steps' time went, as --trace does");
  add_integer(command, "--trace-steps", options.trace_steps, 1, 1000, "How many steps both take, from the third (3)");
  CLI::Option* out =
      add_path(command, "--out", options.out, "DIR", "Save a checkpoint at the end; resume if there is one");
  add_integer(command, "--save-every", options.save_every, 0, kMostSteps, "Also save every so many steps")->needs(out);
  add_integer(command, "--keep", options.keep, 0, kMostSteps, "How many checkpoints stay; 0 for all (2)")->needs(out);
  add_path(command, "--export", options.export_folder, "DIR", "At the end, write a Hugging Face folder in --dtype");
}

void add_planning(CLI::App& command, PlanCommandOptions& options) {
  CLI::Option* json = command.add_flag("--json", options.json, "Print JSON");
  CLI::Option* program = add_integer(command, "--program", options.program, 0, kMaxMeshRanks,
                                     "Print the instructions of this rank instead");
  add_files(command, "--hardware", options.hardware,
            "For an estimate: h100, a100, or the JSON of kernels_bench and collectives_bench")
      ->type_name("NAME");
  add_integer(command, "--devices-per-host", options.devices_per_host, 1, 1024, "GPUs on each host (8)");
  add_real(command, "--memory", options.memory, 1e-6, 1e6, "GiB for each device (that of the hardware)");
  add_real(command, "--network", options.network, 1e-6, 1e6,
           "GB/s between hosts for each device (that of the hardware)");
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

void add_train_options(CLI::App& command, TrainOptions& options) {
  command.option_defaults()->take_last()->group("Model and data");
  add_model_and_data(command, options);
  command.option_defaults()->group("Devices");
  add_parallelism(command, options);
  command.option_defaults()->group("AdamW");
  add_optimizer(command, options);
  command.option_defaults()->group("Results");
  add_outputs(command, options);
}

void add_train_command(CLI::App& app) {
  CLI::App& command = *app.add_subcommand("train", "Train a Llama, Mistral or Qwen model on a mesh of devices");
  const auto options = std::make_shared<TrainOptions>();
  add_train_options(command, *options);
  command.callback([options] { train(*options); });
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
  command.callback([=] {
    options->typed = typed(of_train);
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
  command.callback([=] { verify(*train, *tolerance); });
}

void add_export_command(CLI::App& app) {
  struct Options {
    std::string checkpoint, folder;
    std::optional<DType> dtype;
  };
  CLI::App& command = *app.add_subcommand("export", "Write a checkpoint as a Hugging Face folder");
  const auto options = std::make_shared<Options>();
  add_path(command, "checkpoint", options->checkpoint, "DIR", "A run's --out, or one step in it")->required();
  add_path(command, "folder", options->folder, "DIR", "Where to write")->required();
  add_dtype(command, options->dtype, "The type of the weights (the one that the run computed in)");
  command.callback([options] { export_checkpoint(options->checkpoint, options->folder, options->dtype); });
}

}  // namespace weft::cli
