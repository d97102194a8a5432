#include "weft/models/peft_config.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "weft/runtime/error.h"
#include "weft/train/io/json.h"

namespace weft::detail {
namespace {

/// The keys that are read below, that only choose layers, or that don't bear on what a saved adapter computes. PEFT
/// keeps gaining variants of LoRA, so any other key must be off.
constexpr std::string_view kUnderstoodPeftKeys[] = {"peft_type",
                                                    "task_type",
                                                    "r",
                                                    "lora_alpha",
                                                    "use_rslora",
                                                    "lora_dropout",
                                                    "bias",
                                                    "init_lora_weights",
                                                    "target_modules",
                                                    "exclude_modules",
                                                    "layers_to_transform",
                                                    "layers_pattern",
                                                    "fan_in_fan_out",
                                                    "inference_mode",
                                                    "base_model_name_or_path",
                                                    "revision",
                                                    "auto_mapping",
                                                    "peft_version",
                                                    "megatron_core",
                                                    "qalora_group_size",
                                                    "eva_config",
                                                    "runtime_config"};

bool is_off(const nlohmann::json& value) { return value.empty() || value == false; }

std::string last_name_of(const std::string& path) { return path.substr(path.rfind('.') + 1); }

void refuse_variants(const JsonField& root, const nlohmann::json& values) {
  if (root["peft_type"].string() != "LORA") root["peft_type"].refuse("weft trains only LORA adapters");
  if (const JsonField task = root["task_type"]; task && task.string() != "CAUSAL_LM")
    task.refuse("weft trains only CAUSAL_LM");
  if (const JsonField bias = root["bias"]; bias && bias.string() != "none")
    bias.refuse("weft trains no biases beside an adapter");
  const nlohmann::json init = values.value("init_lora_weights", nlohmann::json());
  if (init.is_string() && init != "gaussian" && init != "eva" && init != "orthogonal") {
    root["init_lora_weights"].refuse(
        "such an adapter goes with changed base weights; save it with PEFT's "
        "path_initial_model_for_weight_conversion, or merge it with PEFT");
  }
  for (const auto& [key, field] : root.members()) {
    if (std::ranges::count(kUnderstoodPeftKeys, key) == 0 && !is_off(values.at(key)))
      field.refuse("weft implements only plain LoRA; merge the adapter with PEFT's merge_and_unload, and train that");
  }
}

/// PEFT saves weights for just the modules that its settings choose, so the weights tell which those are, and a regular
/// expression need not be read. A list is easily edited by hand, though, and PEFT would then ignore the weights.
void check_list_covers(const JsonField& targets, const std::vector<std::string>& modules) {
  const std::vector<JsonField> list = targets.elements();
  for (const std::string& module : modules) {
    const auto covers = [&](const JsonField& target) { return ('.' + module).ends_with('.' + target.string()); };
    if (std::ranges::none_of(list, covers)) targets.refuse(fmt::format("there are weights for {} too", module));
  }
}

/// The modules' last names, which is what people and servers expect, unless those would choose more modules. To PEFT,
/// the last names of a dense MLP's layers would choose the experts too.
std::set<std::string> target_modules_of(const ModelConfig& config, const AdapterConfig& adapter) {
  std::set<std::string> last_names;
  for (const std::string& module : adapter.modules) last_names.insert(last_name_of(module));
  const std::set<std::string> names(adapter.modules.begin(), adapter.modules.end());
  const auto is_chosen_wrongly = [&](const PeftModule& module) {
    return last_names.contains(last_name_of(module.name)) && !names.contains(module.name);
  };
  const auto is_in_mlp = [](const std::string& name) { return path_matches("**.mlp.*", name); };
  const bool chooses_experts = config.experts > 0 && std::ranges::any_of(names, is_in_mlp);
  return chooses_experts || std::ranges::any_of(peft_modules(config), is_chosen_wrongly) ? names : last_names;
}

}  // namespace

PeftSettings parse_peft_config(std::string_view text, const std::string& source,
                               const std::vector<std::string>& modules) {
  constexpr int64_t kPeftDefault = 8;
  const JsonField root = JsonField::parse(text, source);
  const nlohmann::json values = nlohmann::json::parse(text);
  refuse_variants(root, values);
  if (values.value("target_modules", nlohmann::json()).is_array()) check_list_covers(root["target_modules"], modules);
  return {{.rank = root["r"] ? root["r"].integer(1, kMostLoraRank) : kPeftDefault,
           .alpha = root["lora_alpha"] ? root["lora_alpha"].number(0, 1e9) : kPeftDefault,
           .rank_stabilized = root["use_rslora"] && root["use_rslora"].boolean()},
          root["lora_dropout"] ? root["lora_dropout"].number(0, 1) : 0};
}

std::string peft_config_json(const ModelConfig& config, const AdapterConfig& adapter, const std::string& base_model) {
  const double alpha = adapter.lora.alpha_or_default();
  nlohmann::json root = {{"peft_type", "LORA"},
                         {"task_type", "CAUSAL_LM"},
                         {"base_model_name_or_path", nullptr},
                         {"r", adapter.lora.rank},
                         {"lora_alpha", alpha},
                         {"use_rslora", adapter.lora.rank_stabilized},
                         {"lora_dropout", 0.0},
                         {"bias", "none"},
                         {"fan_in_fan_out", peft_modules(config, adapter).front().transposed},
                         {"inference_mode", true},
                         {"target_modules", target_modules_of(config, adapter)}};
  // Some readers take only an integer.
  if (alpha == std::floor(alpha)) root["lora_alpha"] = std::llround(alpha);
  if (!base_model.empty()) root["base_model_name_or_path"] = base_model;
  return root.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
}

}  // namespace weft::detail
