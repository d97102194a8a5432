#include "weft/models/model_config.h"

#include <nlohmann/json.hpp>

#include "weft/models/config_json.h"
#include "weft/models/family.h"
#include "weft/runtime/error.h"

namespace weft {

using namespace detail;

namespace {

/// Makes `root` describe the model that `config` does.
void write_settings(const JsonField& config, nlohmann::json& root) {
  const ModelType& type = model_type_of(config);
  root["model_type"] = type.name;
  root["architectures"] = nlohmann::json::array({type.architecture});
  type.family().write_config(config, root);
}

}  // namespace

ModelConfig ModelConfig::parse(std::string_view text, const std::string& source) {
  const JsonField root = JsonField::parse(text, source);
  const ModelType& type = model_type_of(root);
  if (const JsonField field = root["quantization_config"]) field.refuse("weft trains only unquantised models");
  if (const JsonField field = root["is_causal"]; field && !field.boolean()) field.refuse("weft's attention is causal");

  ModelConfig config;
  static_cast<ModelTraits&>(config) = type.family().read_config(root);
  config.family = type.name;
  nlohmann::json settings = nlohmann::json::object();
  write_settings(root, settings);
  config.settings_ = settings.dump();
  config.outline_ = config.build();
  return config;
}

std::string ModelConfig::to_json(DType dtype, std::string_view original) const {
  nlohmann::json root = parse_for_editing(original);
  write_settings(JsonField::parse(settings_, family), root);
  root["dtype"] = root["torch_dtype"] = dtype == DType::bf16 ? "bfloat16" : "float32";
  root.erase("transformers_weights");  // It names the source's file of weights.
  std::string text = root.dump(2) + "\n";
  check(parse(text, "the exported config.json") == *this,
        "the config.json that is to go with this {} model has settings of another model; leave it out.", family);
  return text;
}

std::unique_ptr<LanguageModel> ModelConfig::build() const {
  const ModelFamily& builder = definition();
  nlohmann::json settings = parse_for_editing(settings_);
  settings[kBalanceWeightKey] = balance_weight;
  return builder.build(JsonField::parse(settings.dump(), family));
}

std::vector<TensorSpec> ModelConfig::tensors(DType dtype) const {
  std::vector<TensorSpec> specs;
  for (const auto& [path, parameter] : outline_->named_parameters()) specs.push_back({path, parameter.shape(), dtype});
  return specs;
}

const ModelFamily& ModelConfig::definition() const {
  check(!settings_.empty(), "this ModelConfig is empty; get one from open_model or ModelConfig::parse.");
  return model_type_of(JsonField::parse(settings_, family)).family();
}

}  // namespace weft
