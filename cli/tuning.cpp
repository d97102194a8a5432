#include "weft/cli/tuning.h"

#include <algorithm>

#include "weft/mesh/axis_roles.h"
#include "weft/models/peft_config.h"
#include "weft/models/tensor_map.h"
#include "weft/runtime/words.h"
#include "weft/train/io/checksum.h"
#include "weft/train/io/json.h"

namespace weft::cli {

using namespace detail;

namespace {

constexpr const char *kAdapterStartAttribute = "adapter-weights", *kFrozenAttribute = "frozen";
constexpr const char* kFreshAdapter = "fresh";
/// Enough for large GEMMs, and few enough that a model of 8 billion parameters trains in 24 GiB.
constexpr int64_t kAdapterMicroBatchTokens = 2048;

std::string attribute_or_empty(const Checkpoint& checkpoint, const char* key) {
  return checkpoint.has_attribute(key) ? checkpoint.attribute(key) : "";
}

/// Modules' names hold nothing that JSON would escape.
std::string adapter_attribute(const AdapterConfig& adapter) {
  std::string modules;
  for (const std::string& module : adapter.modules)
    modules += fmt::format("{}\"{}\"", modules.empty() ? "" : ",", module);
  return fmt::format(R"({{"r":{},"lora_alpha":{},"use_rslora":{},"modules":[{}]}})", adapter.lora.rank,
                     adapter.lora.alpha_or_default(), adapter.lora.rank_stabilized, modules);
}

std::string frozen_attribute(const std::set<std::string>& frozen) {
  Checksum checksum;
  for (const std::string& name : frozen) checksum.add(name + '\n');
  return frozen.empty() ? "" : checksum.hex();
}

std::string describe_adapter(const std::optional<AdapterConfig>& adapter) {
  if (!adapter) return "no adapters";
  return fmt::format("adapters of rank {} and alpha {} on {}", adapter->lora.rank, adapter->lora.alpha_or_default(),
                     counted(std::ssize(adapter->modules), "layer"));
}

/// A pattern may leave out the start of a path, and may name a module for all its parameters.
std::set<std::string> parameters_matching(const ModelConfig& config, const std::vector<std::string>& patterns) {
  if (patterns.empty()) return {};
  const std::vector<Named<Parameter>> parameters = config.build()->named_parameters(/*with_ties=*/true);
  const ModelFamily& family = config.definition();
  std::set<std::string> names;
  for (const std::string& pattern : patterns) {
    const std::string whole = "**." + pattern + ".**";
    bool matches = false;
    for (const auto& [name, parameter] : parameters) {
      if (!path_matches(whole, name) && !path_matches(whole, hugging_face_name(family, name).name)) continue;
      names.insert(std::ranges::find(parameters, parameter, &Named<Parameter>::item)->name);
      matches = true;
    }
    check(matches, "--freeze {} matches no parameter or module. The parameters have names like {} and {}.", pattern,
          parameters[0].name, parameters[parameters.size() / 2].name);
  }
  check(names.size() < config.tensors().size(), "--freeze matches every parameter, which leaves nothing to train.");
  return names;
}

/// `stored`, or else the default, with whatever the options say in place of its settings.
std::optional<AdapterConfig> asked_adapter(const TrainOptions& options, const ModelConfig& config,
                                           const std::optional<AdapterConfig>& stored) {
  if (!stored && !options.lora) {
    check(!options.lora_alpha && options.lora_targets.empty(), "--lora-alpha and --lora-targets need --lora RANK.");
    return std::nullopt;
  }
  AdapterConfig adapter = stored.value_or(AdapterConfig{});
  if (options.lora) adapter.lora.rank = *options.lora;
  if (options.lora_alpha) adapter.lora.alpha = options.lora_alpha;
  if (!stored || !options.lora_targets.empty()) adapter.modules = adapter_modules(config, options.lora_targets);
  return adapter;
}

/// Takes the settings and the weights of --adapter.
void start_from_adapter(const TrainOptions& options, Tuning& tuning, ModelSource& source) {
  const AdapterSource opened = open_adapter(options.adapter, source.config, source.weights.value_or(TensorStore{}));
  const bool only_plans = options.data.empty() && options.validation.empty() && options.export_folder.empty();
  check(source.weights.has_value() || only_plans,
        "--adapter needs the weights that it was trained on, and --model gives only a shape.");
  if (source.weights) source.weights->update(opened.weights);
  tuning.adapter = opened.config;
  tuning.adapter_fingerprint = opened.weights.fingerprint(opened.weights.names());
  if (opened.dropout > 0)
    tuning.notices.push_back(
        fmt::format("The adapter's lora_dropout is {}, and weft trains without it.", opened.dropout));
}

/// For a `source` that came from a checkpoint, which may lack the frozen weights. Returns the checkpoint's adapter, and
/// its base if that serves this run too. A run that `resumes` the checkpoint loads the trained weights by itself.
Tuning complete_from_base(const Checkpoint& checkpoint, bool resumes, ModelSource& source) {
  Tuning tuning = tuning_in(checkpoint);
  if (tuning.adapter) source.weights = checkpoint.tensors();
  if (tuning.base.empty()) return tuning;
  TensorStore weights = open_base(checkpoint, tuning.base, source.config);
  if (!resumes) weights.update(*source.weights);
  source.weights = std::move(weights);
  // A run without adapters has trained some of the model's own weights away from the base's.
  if (!resumes && !tuning.adapter) tuning.base.clear();
  return tuning;
}

/// Takes the adapter of --adapter, or else of the checkpoint that the run goes on from, or else of --model.
void find_stored_adapter(const TrainOptions& options, const std::optional<Checkpoint>& start, Tuning& tuning,
                         ModelSource& source) {
  const Tuning saved = start ? tuning_in(*start) : Tuning{};
  // A checkpoint has all that a run needs of the adapter that it began with, so the original may have gone.
  const bool is_superseded = saved.adapter && (options.inherited.contains("adapter") || !is_folder(options.adapter));
  if (!options.adapter.empty() && !is_superseded) {
    check(!options.model_checkpoint.empty() || !tuning.adapter,
          "--model {} has an adapter of its own; leave --adapter out.", options.model);
    start_from_adapter(options, tuning, source);
  } else if (saved.adapter) {
    tuning.adapter = saved.adapter;
    tuning.adapter_fingerprint = saved.adapter_fingerprint;
  } else if (tuning.adapter) {
    const PeftModule last = peft_modules(source.config, *tuning.adapter).back();
    tuning.adapter_fingerprint = source.weights->fingerprint({last.parts.front().b_name()});
  }
}

/// The optimizer's state in a checkpoint is for what that run trained, so a run that goes on from it can't change that.
void check_trains_the_same(const Tuning& tuning, const Checkpoint& start) {
  const Tuning saved = tuning_in(start);
  const auto require = [&](bool same, const std::string& difference) {
    check(same, "{0} {1}. Resume it as it was, or begin another run from its weights with --model {0} and a new --out.",
          start.folder(), difference);
  };
  require(saved.adapter == tuning.adapter,
          fmt::format("trains {}, and this run would train {}", describe_adapter(saved.adapter),
                      describe_adapter(tuning.adapter)));
  require(saved.adapter_fingerprint == tuning.adapter_fingerprint, "didn't start from this --adapter");
  require(attribute_or_empty(start, kFrozenAttribute) == frozen_attribute(tuning.frozen), "has another --freeze");
}

}  // namespace

void count_work(Tuning& tuning, const ModelConfig& config) {
  const std::unique_ptr<LanguageModel> model = config.build();
  tuning.apply(*model, config);
  const auto size = [](const Parameter& parameter) { return parameter ? product(parameter.shape()) : 0; };
  for (const auto& [name, parameter] : model->named_parameters()) {
    (parameter.frozen() ? tuning.frozen_parameters : tuning.trained_parameters) += size(parameter);
  }
  for (const auto& [name, module] : model->named_modules()) {
    const auto* layer = dynamic_cast<const Linear*>(module);
    if (layer != nullptr)
      tuning.extra_flops_per_token += static_cast<double>(6 * (size(layer->lora_a) + size(layer->lora_b)));
  }
  for (const auto& [weight, used] : model->weight_uses()) {
    if (weight.frozen()) tuning.extra_flops_per_token -= static_cast<double>(2 * used);
  }
}

void Tuning::apply(LanguageModel& model, const ModelConfig& config) const {
  if (adapter) add_adapter(model, config, *adapter);
  for (const auto& [name, parameter] : model.named_parameters()) {
    if (frozen.contains(name)) parameter.freeze();
  }
}

void Tuning::add_attributes(StringMap& attributes) const {
  if (!frozen.empty()) attributes[kFrozenAttribute] = frozen_attribute(frozen);
  if (!adapter) return;
  attributes[Manifest::kAdapterAttribute] = adapter_attribute(*adapter);
  attributes[kAdapterStartAttribute] = adapter_fingerprint;
}

Tuning tuning_in(const Checkpoint& checkpoint) {
  Tuning tuning{.base = attribute_or_empty(checkpoint, Manifest::kBaseAttribute)};
  if (!checkpoint.has_attribute(Manifest::kAdapterAttribute)) return tuning;
  const JsonField saved =
      JsonField::parse(checkpoint.attribute(Manifest::kAdapterAttribute), "the adapter in " + checkpoint.folder());
  tuning.adapter.emplace().lora = {saved["r"].integer(1, kMostLoraRank), saved["lora_alpha"].number(0, 1e9),
                                   saved["use_rslora"].boolean()};
  for (const JsonField& module : saved["modules"].elements()) tuning.adapter->modules.push_back(module.string());
  tuning.adapter_fingerprint = checkpoint.attribute(kAdapterStartAttribute);
  return tuning;
}

TensorStore open_base(const Checkpoint& checkpoint, const std::string& folder, const ModelConfig& config) {
  const std::string needs =
      fmt::format("{} holds only what was trained, and its base model, {},", checkpoint.folder(), folder);
  check(is_file(folder + "/" + kConfigFile), "{} is gone. Put it back, or say where it is now with --model.", needs);
  TensorStore weights = open_model_weights(folder, config);
  check(fingerprint_of(weights, config) == checkpoint.attribute("weights"),
        "{} has other weights than the run began with. Put the original back, or say where it is with --model.", needs);
  return weights;
}

std::string fingerprint_of(const TensorStore& weights, const ModelConfig& config) {
  std::vector<std::string> names;
  for (const TensorSpec& tensor : config.tensors()) names.push_back(tensor.name);
  std::ranges::sort(names);
  return weights.fingerprint(names);
}

Tuning open_tuning(const TrainOptions& options, const std::optional<Checkpoint>& checkpoint, ModelSource& source) {
  const std::optional<Checkpoint> start =
      options.start.empty() ? std::nullopt : std::optional(Checkpoint(options.start));
  Tuning tuning = checkpoint ? complete_from_base(*checkpoint, !options.model_checkpoint.empty(), source) : Tuning{};
  if (!checkpoint && source.weights) tuning.base = resolved_path(options.model);
  find_stored_adapter(options, start, tuning, source);

  const std::optional<AdapterConfig> asked = asked_adapter(options, source.config, tuning.adapter);
  check(
      start || !tuning.adapter || asked == tuning.adapter,
      "{} has {}, and the options ask for {}. Leave out --lora, --lora-alpha and --lora-targets; or for new adapters, "
      "train a model that you have exported with --merge.",
      options.adapter.empty() ? options.model : options.adapter, describe_adapter(tuning.adapter),
      describe_adapter(asked));
  if (asked && !tuning.adapter) tuning.adapter_fingerprint = kFreshAdapter;
  tuning.adapter = asked;
  check(!asked || options.freeze.empty(),
        "adapters freeze the whole model already; choose their layers with --lora-targets, and leave --freeze out.");
  tuning.frozen = parameters_matching(source.config, options.freeze);
  if (start) check_trains_the_same(tuning, *start);

  if (!tuning.is_partial()) return {.trained_parameters = source.config.parameter_count()};
  count_work(tuning, source.config);
  tuning.notices.push_back(
      fmt::format("Training {} parameters: {}.{}", tuning.trained_parameters,
                  asked ? describe_adapter(asked) : "those that --freeze leaves",
                  tuning.base.empty() ? "" : " Checkpoints hold only those, so keep the base model."));
  return tuning;
}

void apply_fine_tuning_defaults(TrainOptions& options, bool has_adapter, bool has_examples) {
  // A cut may lie inside a block, which then can't be recomputed.
  if ((has_adapter || has_examples) && !options.values.contains("recompute") && options.cuts.empty())
    options.recompute = Recompute::cheap;
  if (!has_adapter) return;
  const int64_t share = ceil_div<int64_t>(options.batch, rank_count(data_axes(options.mesh)));
  const int64_t rows = std::max<int64_t>(1, kAdapterMicroBatchTokens / options.seq);
  // A pipeline cuts the batch by itself.
  if (options.micro_batch == 0 && size_of_axis(options.mesh, kPipelineAxis) == 1 && rows < share)
    options.micro_batch = rows;
}

}  // namespace weft::cli
