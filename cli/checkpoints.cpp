#include "weft/cli/checkpoints.h"

#include "weft/models/config_json.h"
#include "weft/models/export.h"
#include "weft/train/io/json.h"

namespace weft::cli {
namespace {

LlamaConfig saved_config(const Checkpoint& checkpoint, const StringMap& attachments) {
  const auto config = attachments.find(kConfigFile);
  check(config != attachments.end(), "{} has no {}, so it is not of a model from `weft train`.", checkpoint.folder(),
        kConfigFile);
  return parse_llama_config(config->second, checkpoint.folder() + "/" + kConfigFile);
}

std::string describe_schedule(const LearningRateSchedule& schedule) {
  const bool constant = schedule.kind == LearningRateSchedule::Kind::constant;
  return fmt::format("{} after {} steps of warm-up, {}", schedule.peak, schedule.warmup,
                     constant ? "constant" : fmt::format("cosine to step {}", schedule.steps));
}

}  // namespace

StringMap run_attributes(const RunSetup& setup) {
  const std::optional<TensorStore>& weights = setup.source.weights;
  const TrainOptions& options = setup.options;
  return {{"weights", weights ? weights->fingerprint(weights->names()) : "fresh"},
          {"data", setup.data_fingerprint},
          {"seq", std::to_string(options.seq)},
          {"seed", std::to_string(options.seed)},
          {"order", options.no_shuffle ? "in sequence" : "shuffled"},
          {"batch", std::to_string(options.batch)},
          {"schedule", describe_schedule(setup.schedule)},
          {"weight-decay", fmt::format("{}", options.weight_decay)},
          {"clip", fmt::format("{}", options.clip)},
          {"dtype", name_of(setup.dtype)},
          {"mesh", to_string(setup.mesh)}};
}

StringMap with_position(StringMap attributes, int64_t position) {
  attributes["position"] = std::to_string(position);
  return attributes;
}

int64_t saved_position(const Checkpoint& checkpoint) {
  return JsonField::parse(checkpoint.attribute("position"), "the position in " + checkpoint.folder())
      .integer(0, INT64_MAX / 2);
}

std::vector<std::string> check_resumable(const Checkpoint& checkpoint, const RunSetup& setup,
                                         const StringMap& attributes) {
  const auto same = [&](const char* key) { return checkpoint.attribute(key) == attributes.at(key); };
  const auto change = [&](const char* key) {
    return fmt::format("{} was {} and is now {}", key, checkpoint.attribute(key), attributes.at(key));
  };
  const auto require = [&](bool holds, const std::string& difference) {
    check(holds, "{} belongs to another run: {}. Give that run's options to resume it, or choose another --out.",
          setup.options.out, difference);
  };
  require(saved_config(checkpoint, checkpoint.attachments()) == setup.source.config, "its model has another config");
  require(same("weights"), "its model started from other weights");
  // A run of no steps reads no training data, so it may score or export any checkpoint of its model.
  if (setup.steps == 0) return {};
  require(same("data"), "it was trained on other data");
  for (const char* key : {"seq", "seed", "order"}) require(same(key), change(key));
  check(
      checkpoint.step() <= setup.steps,
      "{} is already at step {}, and this run would end at step {}. Give --steps {} or more, or choose another --out.",
      setup.options.out, checkpoint.step(), setup.steps, checkpoint.step());

  std::vector<std::string> notes;
  for (const char* key : {"batch", "schedule", "weight-decay", "clip", "dtype", "mesh"}) {
    if (checkpoint.has_attribute(key) && !same(key)) notes.push_back(change(key));
  }
  return notes;
}

void report_damage(const std::string& folder, const std::string& reason) {
  fmt::print(stderr, "weft: passing over {}, which is damaged: {}\n", folder, reason);
}

void export_checkpoint(const std::string& path, const std::string& folder, std::optional<DType> dtype) {
  const Checkpoint checkpoint = open_checkpoint(path, report_damage);
  ExportOptions options{.files = checkpoint.attachments()};
  const LlamaConfig config = saved_config(checkpoint, options.files);
  options.dtype = dtype ? *dtype : checkpoint.attribute("dtype") == name_of(DType::f32) ? DType::f32 : DType::bf16;
  export_llama(config, checkpoint.tensors(), folder, options);
  fmt::print("Exported step {} to {} in {}.\n", checkpoint.step(), folder, name_of(options.dtype));
}

}  // namespace weft::cli
