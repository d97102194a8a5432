#include "weft/cli/setup.h"

#include <algorithm>
#include <cstring>

#include "weft/cli/data_files.h"
#include "weft/cli/documents.h"
#include "weft/cli/model_source.h"
#include "weft/cli/optimizer.h"
#include "weft/dtensor/quantized.h"
#include "weft/mesh/axis_roles.h"
#include "weft/models/parallelize.h"
#include "weft/nn/gemm_dtype.h"
#include "weft/nn/materialize.h"
#include "weft/runtime/error.h"
#include "weft/train/checkpoint/state.h"

namespace weft::cli {
namespace {

constexpr int64_t kMostTokensInAStep = 1 << 27;
/// A rate that suits fresh weights would wreck trained ones.
constexpr double kFreshLearningRate = 6e-4, kFineTuningLearningRate = 2e-5, kAdapterLearningRate = 2e-4;
constexpr int64_t kDefaultWarmup = 20;

LaunchOptions resolve_launch(const TrainOptions& options) {
  const DeviceKind device = options.device ? *options.device : gpu_count() > 0 ? DeviceKind::cuda : DeviceKind::cpu;
  return {.device = device, .kernels = options.kernels, .timeout = std::chrono::duration<double>(options.timeout)};
}

DType resolve_dtype(const TrainOptions& options, DeviceKind device) {
  if (options.gemm_dtype == GemmDType::none)
    return options.dtype.value_or(device == DeviceKind::cuda ? DType::bf16 : DType::f32);
  const GemmDType own = detail::gemm_dtype_of(device);
  check(options.gemm_dtype == own, "--gemm-dtype {} doesn't run on --device {}; give --gemm-dtype {}.",
        name_of(options.gemm_dtype), device == DeviceKind::cuda ? "cuda" : "cpu", name_of(own));
  check(options.dtype.value_or(DType::bf16) == DType::bf16, "--gemm-dtype {} needs --dtype bf16, and this run has f32.",
        name_of(own));
  return DType::bf16;
}

std::vector<DataSet> open_sets(DataFiles& files, const std::vector<FileSet>& named) {
  double total_weight = 0;
  for (const FileSet& set : named) total_weight += set.weight;
  std::vector<DataSet> sets;
  for (const FileSet& set : named) {
    const TokenStream tokens = files.open(set.files);
    sets.push_back({set, tokens, tokens.fingerprint(), set.weight / total_weight});
  }
  return sets;
}

/// Throws if a set has no sample, or a document that doesn't fit.
int64_t count_all_samples(std::vector<DataSet>& sets, const TrainOptions& options) {
  int64_t samples = 0;
  for (DataSet& set : sets) {
    samples += count_samples(set.tokens, options.seq, options.too_long);
    // Another fate for the long documents makes other rows, which a resume must not mistake for the same.
    if (set.tokens.longest_document() > options.seq + 1) set.fingerprint += "-" + options.values.at("too-long").at(0);
  }
  return samples;
}

void open_source(RunSetup& setup) {
  const TrainOptions& options = setup.options;
  const bool resumes = !options.model_checkpoint.empty();
  const std::optional<Checkpoint> checkpoint =
      resumes ? Checkpoint(options.model_checkpoint) : checkpoint_named_by(options.model);
  setup.source = checkpoint ? model_in(*checkpoint) : open_model(options.model, files_of_the_run(options));
  options.rope.apply(setup.source);
  setup.tuning = open_tuning(options, checkpoint, setup.source);
  const std::optional<TensorStore>& weights = setup.source.weights;
  setup.weights_fingerprint = resumes   ? checkpoint->attribute("weights")
                              : weights ? fingerprint_of(*weights, setup.source.config)
                                        : "fresh";
}

void apply_expert_options(const TrainOptions& options, ModelConfig& config) {
  const int ranks = detail::size_of_axis(options.mesh, detail::kExpertAxis);
  check(config.experts > 0 || ranks == 1,
        "--mesh has ep={0}, which spreads experts, and {1} has none. For data parallelism, give dp={0}.", ranks,
        options.model);
  check(config.experts > 0 || options.router_aux.value_or(0) == 0,
        "--router-aux weighs the balancing loss of experts, and {} has none; leave it out.", options.model);
  config.balance_weight = options.router_aux.value_or(config.balance_weight);
}

/// The weights come from the checkpoint even where --model is given too, so its tokens are the ones that count.
void check_tokens_suit_the_checkpoint(const RunSetup& setup) {
  if (setup.options.start.empty() || !setup.options.model_checkpoint.empty()) return;
  ModelSource trained = model_in(Checkpoint(setup.options.start));
  setup.options.rope.apply(trained);
  if (trained.config != setup.source.config) return;  // The run refuses that when it opens the checkpoint.
  TrainOptions options = setup.options;
  options.model_checkpoint = options.start;
  DataFiles files(options, trained);
  for (const auto* sets : {&setup.data, &setup.validation}) {
    for (const DataSet& set : *sets) {
      check(files.open(set.files).fingerprint() == set.fingerprint,
            "{} becomes other tokens for --model {} than for {}, which the run goes on from. Leave --model out.",
            set.tokens.name(), setup.options.model, options.start);
    }
  }
}

LanguageModel& spread(LanguageModel& model, const RunSetup& setup, const DeviceMesh& mesh, bool initialize) {
  setup.tuning.apply(model, setup.source.config);
  // A frozen weight that is in the base model's files is never saved or exported from memory, so 8 bits of it will do.
  set_gemm_dtype(model, setup.options.gemm_dtype, {.quantize_frozen = !setup.tuning.base.empty()});
  set_gemm_dtype(model.lm_head, GemmDType::none);
  parallelize_model(model, mesh,
                    {.recompute = setup.options.recompute,
                     .reshard_after_forward = !setup.options.no_reshard,
                     .schedule = setup.options.pipeline,
                     .cuts = setup.options.cuts});
  materialize(model, mesh, {.dtype = setup.dtype, .seed = setup.options.seed, .initialize = initialize});
  return model;
}

}  // namespace

std::string shell_word(std::string path) {
  if (path.starts_with('-')) path.insert(0, "./");
  const auto is_plain = [](unsigned char c) { return std::isalnum(c) != 0 || std::strchr("/._-+", c) != nullptr; };
  if (std::ranges::all_of(path, is_plain)) return path;
  std::string word = "'";
  for (const char c : path) word += c == '\'' ? R"('\'')" : std::string(1, c);
  return word + "'";
}

RunSetup::RunSetup(TrainOptions given)
    : options(std::move(given)),
      mesh(options.mesh),
      launch(resolve_launch(options)),
      dtype(resolve_dtype(options, launch.device.value_or(DeviceKind::cpu))) {
  open_source(*this);
  apply_expert_options(options, source.config);
  lr = options.lr.value_or(tuning.adapter   ? kAdapterLearningRate
                           : source.weights ? kFineTuningLearningRate
                                            : kFreshLearningRate);
  check(options.min_lr.value_or(0) <= lr, "--min-lr {} is above the peak, --lr {}.", options.min_lr.value_or(0), lr);
  DataFiles files(options, source);
  data = open_sets(files, training_sets(options.data));
  validation = open_sets(files, validation_sets(options.validation));
  check_tokens_suit_the_checkpoint(*this);
  if (!options.values.contains("seq")) options.seq = default_seq(*this);
  check(options.batch * options.seq <= kMostTokensInAStep,
        "--batch {} of --seq {} is more than the {} tokens that a step may have.", options.batch, options.seq,
        kMostTokensInAStep);
  samples = count_all_samples(data, options);
  count_all_samples(validation, options);
  notices = files.finish(data.empty() ? nullptr : &data[0].tokens);
  if (options.rope) notices.push_back(fmt::format("RoPE has {}.", describe_rope(source.config)));
  const bool has_examples = std::ranges::any_of(data, &TokenStream::has_documents, &DataSet::tokens);
  apply_fine_tuning_defaults(options, tuning.adapter.has_value(), has_examples);
  adopt_chat_format(*this);
  if (options.mask_documents) document_ends = cli::document_ends(*this);
  has_positions = options.mask_documents || has_examples;
  if (data.empty()) return;

  const bool is_text = data[0].tokens.is_text();
  for (const auto* sets : {&data, &validation}) {
    for (const DataSet& set : *sets) {
      check(set.tokens.is_text() == is_text,
            "one of {} and {} is text and the other holds tokens; give files of one kind.", data[0].tokens.name(),
            set.tokens.name());
    }
  }
}

std::string RunSetup::describe_types() const {
  if (options.gemm_dtype == GemmDType::none) return name_of(dtype);
  return fmt::format("{} with {} products", name_of(dtype), name_of(options.gemm_dtype));
}

TokenLoaderOptions RunSetup::loader_options() const {
  return {options.batch, options.seq, !options.no_shuffle, options.seed, options.too_long, document_ends};
}

Batch RunSetup::blank_batch(const DeviceMesh& data_mesh) const {
  Batch batch = zero_batch(data_mesh, options.batch, options.seq);
  if (has_positions) batch.set("positions", zero_batch(data_mesh, options.batch, options.seq).tokens);
  return batch;
}

std::vector<WeightedStream> RunSetup::mix() const {
  std::vector<WeightedStream> streams;
  streams.reserve(data.size());
  for (const DataSet& set : data) streams.push_back({set.tokens, set.weight});
  return streams;
}

int64_t RunSetup::position_after(int64_t position, int64_t batches) const {
  const int64_t left_in_epoch = samples - position % samples, batches_left = ceil_div(left_in_epoch, options.batch);
  if (!options.epochs || batches < batches_left) return position + batches * options.batch;
  const int64_t beyond = batches - batches_left, per_epoch = ceil_div(samples, options.batch);
  return position + left_in_epoch + beyond / per_epoch * samples + beyond % per_epoch * options.batch;
}

Course RunSetup::course_from(int64_t step, int64_t position) const {
  int64_t steps = options.steps.value_or(0);
  if (!data.empty() && (options.epochs || !options.steps)) {
    // The data sets the end, so it stays where it is when a resume changes the batch.
    const int64_t later_epochs = options.epochs.value_or(1) - 1 - position / samples;
    const int64_t left = later_epochs < 0 ? 0
                                          : ceil_div(samples - position % samples, options.batch) +
                                                later_epochs * ceil_div(samples, options.batch);
    steps = std::min(step + left, options.steps.value_or(INT64_MAX));
  }
  const int64_t end = options.decay_steps.value_or(steps);
  const double default_fraction = options.schedule == LearningRateSchedule::Kind::cosine ? 0.1 : 0;
  return {steps,
          {.kind = options.schedule,
           .peak = lr,
           .warmup = options.warmup.value_or(std::clamp<int64_t>(end / 2, 1, kDefaultWarmup)),
           .steps = end,
           .final_fraction = options.min_lr && lr > 0 ? *options.min_lr / lr : default_fraction,
           .cooldown = options.cooldown.value_or(end / 5)}};
}

OptionValues RunSetup::resolved_options(const Course& course) const {
  OptionValues values = options.values;
  const auto resolve = [&](const char* name, const auto&... words) { values[name] = {fmt::format("{}", words)...}; };
  resolve("batch", options.batch);
  resolve("seq", options.seq);
  resolve("seed", options.seed);
  resolve("dtype", name_of(dtype));
  resolve("optimizer", name_of(options.optimizer));
  resolve("lr", lr);
  resolve("schedule", name_of(options.schedule));
  resolve("betas", options.betas[0], options.betas[1]);
  resolve("eps", options.eps);
  resolve("weight-decay", options.weight_decay);
  resolve("clip", options.clip);
  if (source.config.experts > 0) resolve("router-aux", source.config.balance_weight);
  resolve("save-every", to_string(options.save_every));
  resolve("keep", options.keep);
  if (options.trains()) {
    resolve("warmup", course.schedule.warmup);
  } else {
    values.erase("steps");
  }
  return values;
}

RankTrainer::RankTrainer(const RunSetup& setup, const DeviceMesh& mesh, const std::optional<TensorStore>& checkpoint)
    : built(setup.source.config.build()),
      model(spread(*built, setup, mesh, /*initialize=*/!checkpoint && !setup.source.weights)),
      trainer(model, mesh, main_rule(setup), [this](const Batch& batch) { return model.loss(batch); },
              {.dtype = setup.dtype,
               .seed = setup.options.seed,
               .optimizer = optimizer_options(setup, model),
               .micro_batch = setup.options.micro_batch,
               .reduce_every_micro_batch = !setup.options.reduce_once,
               .async_tp = setup.options.async_tp}) {
  saves_frozen = setup.tuning.base.empty();
  const StateDict resumed = checkpoint ? state() : StateDict{};
  if (checkpoint) load_state(*checkpoint, resumed);
  if (!setup.source.weights) return;
  StateDict rest = model.state_dict();
  std::erase_if(rest, [&](const auto& entry) { return resumed.contains(entry.first); });
  // New adapters keep the values that they were drawn with.
  for (const auto& [name, matrix] : adapter_state(model)) {
    if (!setup.source.weights->contains(name)) rest.erase(name);
  }
  load_state(*setup.source.weights, rest);
}

StateDict RankTrainer::state() const {
  StateDict tensors = trainer.state_dict();
  tensors.erase("dropout_counter");  // No family trains with dropout.
  return saves_frozen ? tensors : without_frozen(model, tensors);
}

}  // namespace weft::cli
