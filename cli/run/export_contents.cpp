#include "weft/cli/run/export_contents.h"

#include "weft/cli/rope_change.h"
#include "weft/models/config_json.h"
#include "weft/train/io/json.h"
#include "weft/train/shared_error.h"

namespace weft::cli {

using namespace detail;

namespace {

constexpr const char* kMarkKey = "weft_run";
constexpr const char* kMarkStepKey = "weft_step";  ///< In an adapter's file, whose metadata is flat.

ExportMark parse_mark(const std::string& run, const std::string& step, const std::string& path) {
  return {run, JsonField::parse(step, "the step in " + path).integer(0, INT64_MAX)};
}

/// PEFT takes all of a model's settings from the base, so with another RoPE it would load another model.
void check_base_has_the_rope(const ModelConfig& config, const std::string& base) {
  const std::string path = base + "/" + kConfigFile;
  if (!is_file(path)) return;
  const std::string own = describe_rope(config);
  check(describe_rope(ModelConfig::parse(read_file(path, kMaxConfigBytes), path)) == own,
        "the adapters' RoPE has {}, unlike that of {}, and a PEFT folder can't record that. Add --merge to export a "
        "whole model.",
        own, base);
}

}  // namespace

std::optional<ExportMark> mark_in(const std::string& folder) {
  if (const std::string path = folder + "/" + kAdapterWeightsFile; is_file(path)) {
    StringMap metadata = SafetensorsFile(path).metadata;
    if (!metadata.contains(kMarkKey)) return std::nullopt;
    return parse_mark(metadata[kMarkKey], metadata[kMarkStepKey], path);
  }
  const std::string path = folder + "/" + kConfigFile;
  if (!is_file(path)) return std::nullopt;
  const JsonField mark = JsonField::parse(read_file(path, kMaxConfigBytes), path)[kMarkKey];
  if (!mark) return std::nullopt;
  return parse_mark(mark["id"].string(), mark["step"].string(), path);
}

ExportContents::ExportContents(const ModelSource& model, const Tuning& tuning, bool merge, DType computed_in)
    : config(model.config),
      files(model.files),
      tuning(tuning),
      is_adapter(tuning.adapter && !merge),
      dtype(is_adapter ? DType::f32 : computed_in) {
  check(tuning.adapter || !merge, "--merge needs adapters to merge: --lora or --adapter.");
  if (is_adapter || tuning.base.empty()) return;
  base_ = model.weights;
  // The base never trained in the compute type, so a merge keeps the precision that its files have.
  if (merge && base_->holds_f32(config.tensors().front().name)) dtype = DType::f32;
}

void ExportContents::prepare(const std::string& folder) const {
  check(tuning.base.empty() || resolved_path(folder) != resolved_path(tuning.base),
        "{} is the base model, which the run's checkpoints need; export to another folder.", folder);
  if (is_adapter && !tuning.base.empty()) check_base_has_the_rope(config, tuning.base);
  if (is_adapter) return prepare_adapter_folder(folder);
  if (tuning.adapter) check_can_merge(config, *tuning.adapter);
  prepare_export_folder(folder);
}

int64_t ExportContents::bytes() const {
  return (is_adapter ? tuning.trained_parameters : config.parameter_count()) * size_of(dtype);
}

template <class Weights>
void ExportContents::write_weights(const Weights& weights, const std::string& folder) const {
  const std::string step = std::to_string(mark.step);
  if (is_adapter) {
    return export_adapter(config, *tuning.adapter, weights, folder,
                          {dtype, tuning.base, files, {{kMarkKey, mark.run}, {kMarkStepKey, step}}});
  }
  ExportOptions options{.dtype = dtype, .files = files, .base = base_, .merge = tuning.adapter};
  std::string& config_json = options.files.at(kConfigFile);
  config_json = with_config_map(config_json, kMarkKey, {{"id", mark.run}, {"step", step}});
  export_model(config, weights, folder, options);
}

void ExportContents::write(const Module& model, const DeviceMesh& mesh, const std::string& folder) const {
  if (!base_) return write_weights(model.state_dict(), folder);
  share_errors(mesh, "checking the base model", [&] {
    for (const TensorSpec& tensor : config.tensors()) base_->check_unchanged(tensor.name);
  });
  write_weights(without_frozen(model, model.state_dict()), folder);
}

void ExportContents::write(const TensorStore& checkpoint, const std::string& folder) const {
  write_weights(checkpoint, folder);
}

}  // namespace weft::cli
