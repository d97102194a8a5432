#include "weft/cli/train_options.h"

#include <algorithm>
#include <cmath>

#include "weft/cli/options/declare.h"
#include "weft/mesh/axis_roles.h"
#include "weft/models/config_json.h"
#include "weft/models/peft_config.h"
#include "weft/models/presets.h"
#include "weft/runtime/error.h"

namespace weft::cli {

using namespace detail;

namespace {

constexpr int64_t kMostSteps = 1'000'000'000, kMostEpochs = 1'000'000, kMostSequences = 1 << 24;
constexpr std::pair<char, double> kSecondsIn[] = {{'h', 3600}, {'m', 60}, {'s', 1}};

std::vector<std::pair<std::string, LearningRateSchedule::Kind>> schedule_names() {
  using enum LearningRateSchedule::Kind;
  return {{"constant", constant}, {"cosine", cosine}, {"linear", linear}, {"wsd", wsd}};
}

SaveInterval parse_interval(const std::string& text) {
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error == std::errc{} && number >= 0 && number <= kMostSteps) {
    if (*end == '\0' && number == std::floor(number)) return {.steps = static_cast<int64_t>(number)};
    for (const auto& [unit, seconds] : kSecondsIn) {
      if (end[0] == unit && end[1] == '\0') return {.seconds = number * seconds};
    }
  }
  fail("{} is neither a whole number of steps nor a time such as 90s, 15m or 2h", text);
}

MeshShape resolve_mesh(const std::string& text) {
  return detail::standard_mesh(text.empty() ? MeshShape{} : parse_mesh_shape(text));
}

void add_model_and_data(CLI::App& command, TrainOptions& options) {
  add_path(command, "--model", options.model, "NAME",
           "A Hugging Face folder or a checkpoint; or for fresh weights a config.json or one of:\n" + preset_names());
  add_files(command, "--data", options.data,
            "Text, JSON Lines, Parquet, folders of them, or token files (llm.c, Megatron, .npy).\n"
            "Records may hold text, messages, a prompt and a completion, or input_ids and labels.\n"
            "For a mix, give weights: a.bin:0.7 b.bin:0.3");
  add_path(command, "--tokenizer", options.tokenizer, "DIR", "For a model that has none (else text is read as bytes)");
  command.add_option("--field", options.field, "The key or column of each record's text (text)")->type_name("KEY");
  add_choice<int>(command, "--token-bits", options.token_bits, {{"16", 16}, {"32", 32}},
                  "The width of the tokens in files that have no header");
  add_path(command, "--chat-template", options.chat_template, "FILE", "A Jinja file, in place of the model's own");
  add_choice<std::string>(command, "--train-on", options.train_on, {{"replies", "replies"}, {"all", "all"}},
                          "The tokens of a conversation or other example that the loss is on (replies)");
  add_choice<TooLong>(
      command, "--too-long", options.too_long,
      {{"refuse", TooLong::refuse}, {"split", TooLong::split}, {"cut", TooLong::cut}, {"drop", TooLong::drop}},
      "What becomes of an example that is longer than --seq (refuse)");
  command.add_flag("--mask-documents", options.mask_documents, "In text, restart attention and positions at each EOS");
  add_integer(command, "--batch", options.batch, 1, kMostSequences, "Sequences in a step, over all ranks (8)");
  add_integer(command, "--seq", options.seq, 1, kMostSequences, "Tokens in a sequence (256, or the longest example)");
  add_integer(command, "--steps", options.steps, 0, kMostSteps, "The step to end at (one pass over the data)");
  add_integer(command, "--epochs", options.epochs, 1, kMostEpochs, "End after exactly so many passes over the data");
  add_real(command, "--router-aux", options.router_aux, 0, kMostBalanceWeight,
           "The weight of the experts' balancing loss (the config's router_aux_loss_coef)");
  add_integer(command, "--seed", options.seed, 0, UINT64_MAX, "For fresh weights and the order of the data (0)");
  command.add_flag("--no-shuffle", options.no_shuffle, "Take the samples in the order of the files");
}

void add_rope(CLI::App& command, RopeChange& rope) {
  add_choice(command, "--rope-scaling", rope.scaling, rope_scaling_names(),
             "How RoPE is stretched, from now on and in the export (the model's own)");
  add_real(command, "--rope-factor", rope.factor, 1, 1e6, "How many times longer the context is than in pretraining");
  add_integer(command, "--rope-original-seq", rope.original_seq, 1, INT32_MAX,
              "The context in pretraining (from the model's config)");
  add_real(command, "--rope-theta", rope.theta, 2, 1e18, "The base of RoPE's frequencies (the model's own)");
}

void add_tuning(CLI::App& command, TrainOptions& options) {
  const auto add_patterns = [&](const char* name, std::vector<std::string>& patterns, const char* help) {
    command.add_option(name, patterns, help)->type_name("PATTERN")->take_all();
  };
  add_integer(command, "--lora", options.lora, 1, kMostLoraRank, "Train only LoRA adapters, of this rank")
      ->type_name("RANK");
  add_real(command, "--lora-alpha", options.lora_alpha, 1e-9, 1e9,
           "They are scaled by this over the rank (twice the rank)");
  add_patterns("--lora-targets", options.lora_targets,
               "The layers to adapt, such as q_proj v_proj (all in the blocks)");
  add_path(command, "--adapter", options.adapter, "DIR", "Start from a PEFT adapter, with its settings");
  command.add_flag("--merge", options.merge, "Make --export write a whole model, and not a PEFT folder");
  add_patterns("--freeze", options.freeze, "Parameters or modules not to train, such as embed_tokens");
}

void add_parallelism(CLI::App& command, TrainOptions& options) {
  add_parsed(command, "--mesh", options.mesh, resolve_mesh,
             "Such as dp=2,tp=2, with the axes pp, replicate (DDP), dp (FSDP), ep (experts), cp (context) and tp");
  add_choice<DeviceKind>(command, "--device", options.device, {{"cpu", DeviceKind::cpu}, {"cuda", DeviceKind::cuda}},
                         "Where to compute (cuda if there is a GPU)");
  add_dtype(command, options.dtype, "The compute type (bf16 on cuda, f32 on cpu)");
  add_choice<GemmDType>(command, "--gemm-dtype", options.gemm_dtype,
                        {{"none", GemmDType::none}, {"int8", GemmDType::int8}, {"fp8", GemmDType::fp8}},
                        "Multiply in 8 bits in the blocks, with bf16 around: int8 on cpu, fp8 on cuda (none)");
  add_integer(command, "--micro-batch", options.micro_batch, 1, kMostSequences,
              "Sequences that a rank takes at a time (all of its share; with adapters, 2048 tokens)");
  add_choice<Recompute>(command, "--recompute", options.recompute,
                        {{"none", Recompute::none}, {"cheap", Recompute::cheap}, {"block", Recompute::block}},
                        "Activations to compute again in backward (none; with adapters, cheap)");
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
  add_off_flag(command, "--no-cudnn", options.kernels.cudnn, "On CUDA, our own attention rather than cuDNN's");
  add_off_flag(command, "--no-self-check", options.kernels.self_check,
               "On CUDA, use kernels without checking them first");
  add_real(command, "--timeout", options.timeout, 0.001, 1e7, "Seconds that a rank waits for the others (600)");
}

void add_optimizer(CLI::App& command, TrainOptions& options) {
  add_choice<OptimizerKind>(command, "--optimizer", options.optimizer,
                            {{"adamw", OptimizerKind::adamw}, {"muon", OptimizerKind::muon}},
                            "With muon, Muon takes the blocks' projections and AdamW the rest (adamw)");
  add_real(command, "--lr", options.lr, 0, 1e30,
           "The peak learning rate (6e-4 for fresh weights, 2e-4 for adapters, else 2e-5)");
  add_integer(command, "--warmup", options.warmup, 0, kMostSteps,
              "Steps in which the rate climbs to its peak (20, or half of a shorter run)");
  add_choice(command, "--schedule", options.schedule, schedule_names(), "What it does then (cosine)");
  add_integer(command, "--decay-steps", options.decay_steps, 1, kMostSteps, "The step where the decay ends (the last)");
  add_integer(command, "--cooldown", options.cooldown, 0, kMostSteps, "The steps that wsd's decay takes (a fifth)");
  add_real(command, "--min-lr", options.min_lr, 0, 1e30, "The rate that the decay ends at (cosine: a tenth; else 0)");
  add_real(command, "--betas", options.betas, 0, 0.9999999, "The two decay rates of AdamW's moments (0.9 0.95)")
      ->expected(2)
      ->allow_extra_args(false);
  add_real(command, "--eps", options.eps, 1e-30, 1e6, "What is added to AdamW's denominator (1e-8)");
  add_real(command, "--weight-decay", options.weight_decay, 0, 1e6, "On tensors of two or more dimensions (0.1)");
  add_real(command, "--clip", options.clip, 0, INFINITY, "The largest global gradient norm; 0 for no limit (1)");
}

void add_results(CLI::App& command, TrainOptions& options) {
  add_files(command, "--validation", options.validation, "Held-out data, scored at the end. NAME=FILE names a set");
  add_integer(command, "--validate-every", options.validate_every, 0, kMostSteps, "Also score it every so many steps");
  add_path(command, "--metrics", options.metrics, "FILE", "Write a line of JSON for each step");
  add_path(command, "--tensorboard", options.tensorboard, "DIR", "Write the same numbers as TensorBoard's events");
  add_path(command, "--trace", options.trace, "FILE", "Write a timeline of a few steps, for Perfetto");
  command.add_flag("--profile", options.profile, "End with a table of where those steps' time went, as --trace does");
  add_integer(command, "--trace-steps", options.trace_steps, 1, 1000, "How many steps both take, from the third (3)");
  add_path(command, "--export", options.export_folder, "DIR", "At the end, write a Hugging Face folder in --dtype");
  command.add_flag("--overwrite", options.overwrite, "Replace another run's export, metrics, events or trace");
}

void add_saving(CLI::App& command, TrainOptions& options) {
  add_path(command, "--out", options.out, "DIR",
           "Keep the run's options, metrics and checkpoints here, and resume from them");
  add_parsed(command, "--save-every", options.save_every, parse_interval, "Steps, or a time such as 90s or 2h (15m)")
      ->type_name("N|TIME");
  command.add_flag("--no-save", options.no_save, "Without --out, don't make a folder when a save falls due");
  add_integer(command, "--keep", options.keep, 0, kMostSteps, "How many checkpoints stay; 0 for all (2)");
  add_integer(command, "--keep-every", options.keep_every, 0, kMostSteps, "Save at multiples of this step, for good");
  add_path(command, "--resume-from", options.resume_from, "DIR",
           "Start a new --out from this checkpoint and its optimizer");
  add_integer(command, "--skip-batches", options.skip_batches, 0, kMostSteps, "With it, pass over so many batches");
  add_files(command, "--config", options.config, "Any of these options, as TOML. The command line wins");
  command
      .add_option("--unset", options.unset,
                  "Options to take neither from --config nor from the saved run, such as export")
      ->type_name("NAME")
      ->take_all();
}

}  // namespace

std::string to_string(const SaveInterval& interval) {
  if (interval.seconds == 0) return std::to_string(interval.steps);
  for (const auto& [unit, seconds] : kSecondsIn) {
    if (std::fmod(interval.seconds, seconds) == 0) return fmt::format("{}{}", interval.seconds / seconds, unit);
  }
  return fmt::format("{}s", interval.seconds);
}

std::string name_of(LearningRateSchedule::Kind kind) {
  const auto names = schedule_names();
  return std::ranges::find(names, kind, [](const auto& entry) { return entry.second; })->first;
}

void add_train_options(CLI::App& command, TrainOptions& options) {
  command.option_defaults()->take_last()->group("Model and data");
  add_model_and_data(command, options);
  command.option_defaults()->group("A longer context");
  add_rope(command, options.rope);
  command.option_defaults()->group("Training part of a model");
  add_tuning(command, options);
  command.option_defaults()->group("Devices");
  add_parallelism(command, options);
  command.option_defaults()->group("Optimizer");
  add_optimizer(command, options);
  command.option_defaults()->group("Results");
  add_results(command, options);
  command.option_defaults()->group("Saving and resuming");
  add_saving(command, options);
}

}  // namespace weft::cli
