#include "weft/cli/setup.h"

#include <algorithm>
#include <cstring>
#include <filesystem>

#include "weft/models/config_json.h"
#include "weft/models/llama_plan.h"
#include "weft/nn/materialize.h"
#include "weft/runtime/error.h"
#include "weft/train/checkpoint/state.h"

namespace weft::cli {
namespace {

constexpr int64_t kMostTokensInAStep = 1 << 27;
/// A rate that suits fresh weights would wreck trained ones.
constexpr double kFreshLearningRate = 6e-4, kFineTuningLearningRate = 2e-5;

/// Whatever order they were typed in, the axes that communicate most are innermost, so they join the closest ranks.
MeshShape resolve_mesh(const std::string& text) {
  MeshShape shape{{"pp"}, {"replicate"}, {"dp"}, {"tp"}};
  for (const MeshAxis& axis : text.empty() ? MeshShape{} : parse_mesh_shape(text)) {
    const auto known = std::ranges::find(shape, axis.name, &MeshAxis::name);
    check(known != shape.end(),
          "--mesh has the axis \"{}\", but weft train knows pp (pipeline), replicate (DDP), dp (FSDP) and tp.",
          axis.name);
    known->size = axis.size;
  }
  std::erase_if(shape, [](const MeshAxis& axis) { return axis.size == 1 && axis.name != "dp"; });
  return shape;
}

LaunchOptions resolve_launch(const TrainOptions& options) {
  const DeviceKind device = options.device ? *options.device : gpu_count() > 0 ? DeviceKind::cuda : DeviceKind::cpu;
  return {.device = device, .kernels = options.kernels, .timeout = std::chrono::duration<double>(options.timeout)};
}

[[noreturn]] void refuse_text(const RunSetup& setup, const char* option, const std::vector<std::string>& files) {
  const bool has_tokenizer = setup.source.has_tokenizer();
  const auto script = std::filesystem::read_symlink("/proc/self/exe").replace_filename("weft-tokenize");
  const std::string out = shell_word(std::filesystem::path(files[0]).filename().replace_extension(".tokens.bin"));
  std::string command = fmt::format("python3 {} --tokenizer {} --out {}", shell_word(script),
                                    has_tokenizer ? shell_word(setup.options.model) : "TOKENIZER_FOLDER", out);
  for (const std::string& file : files) command += " " + shell_word(file);
  fail("{} is text, but {} {}. Make a token file, and give {} {}:\n\n  {}\n", files[0], setup.options.model,
       has_tokenizer ? "reads the tokens of its own tokenizer" : "was not trained on bytes", option, out, command);
}

std::optional<TokenStream> open_data(const RunSetup& setup, const char* option, const std::vector<std::string>& files) {
  if (files.empty()) return std::nullopt;
  TokenStreamOptions options{.vocab_size = setup.source.config.vocab_size};
  if (setup.options.token_bits) options.headerless = TokenType{*setup.options.token_bits / 8};
  TokenStream stream(files, options);
  if (stream.is_text() && !setup.source.reads_bytes()) refuse_text(setup, option, files);
  count_samples(stream, setup.options.seq);
  return stream;
}

Llama& spread(Llama& model, const RunSetup& setup, const DeviceMesh& mesh, bool initialize) {
  parallelize_llama(model, mesh,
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
      mesh(resolve_mesh(options.mesh)),
      launch(resolve_launch(options)),
      dtype(options.dtype.value_or(launch.device == DeviceKind::cuda ? DType::bf16 : DType::f32)),
      source(open_llama(options.model)),
      data(open_data(*this, "--data", options.data)),
      validation(open_data(*this, "--validation", options.validation)) {
  check(options.batch * options.seq <= kMostTokensInAStep,
        "--batch {} of --seq {} is more than the {} tokens that a step may have.", options.batch, options.seq,
        kMostTokensInAStep);
  if (validation) validation_fingerprint = validation->fingerprint();
  if (data) {
    check(!validation || validation->is_text() == data->is_text(),
          "one of --data and --validation is text and the other holds tokens; give files of one kind.");
    data_fingerprint = data->fingerprint();
    source.files[kConfigFile] = with_config_flag(source.files[kConfigFile], kReadsBytesKey, data->is_text());
    // Fresh weights learn the tokens of the tokenizer beside their config.json, unless they learn bytes.
    if (const auto model = std::filesystem::absolute(options.model);
        model.filename() == kConfigFile && !data->is_text())
      source.add_files_from(model.parent_path());
    steps = ceil_div(count_samples(*data, options.seq), options.batch);
  }
  steps = options.steps.value_or(steps);
  schedule = {.kind = options.schedule,
              .peak = options.lr.value_or(source.weights ? kFineTuningLearningRate : kFreshLearningRate),
              .warmup = options.warmup,
              .steps = options.decay_steps.value_or(steps)};
}

RankTrainer::RankTrainer(const RunSetup& setup, const DeviceMesh& mesh, const std::optional<TensorStore>& checkpoint)
    : model(setup.source.config),
      trainer(spread(model, setup, mesh, /*initialize=*/!checkpoint && !setup.source.weights), mesh,
              AdamW{.lr = setup.schedule.peak, .weight_decay = setup.options.weight_decay},
              [this](const Batch& batch) { return model.loss(batch.tokens, batch.targets); },
              {.dtype = setup.dtype,
               .optimizer = {.clip = setup.options.clip > 0 ? setup.options.clip : INFINITY},
               .micro_batch = setup.options.micro_batch,
               .reduce_every_micro_batch = !setup.options.reduce_once,
               .async_tp = setup.options.async_tp}) {
  if (checkpoint) {
    load_state(*checkpoint, state());
  } else if (setup.source.weights) {
    load_state(*setup.source.weights, model.state_dict());
  }
  model.refresh();
}

StateDict RankTrainer::state() const {
  StateDict tensors = trainer.state_dict();
  tensors.erase("dropout_counter");  // A Llama has no dropout.
  return tensors;
}

}  // namespace weft::cli
