#include "weft/models/adapter.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "weft/models/peft_module.h"
#include "weft/models/tensor_map.h"
#include "weft/runtime/error.h"

namespace weft {

using namespace detail;

namespace {

bool is_named_by(const PeftModule& module, const std::string& pattern) {
  const auto fits = [&](const std::string& path) { return path_matches(pattern, path); };
  return fits(module.name) || std::ranges::any_of(module.parts, fits, &PeftModule::Part::path);
}

}  // namespace

std::vector<TensorSpec> PeftModule::tensors(int64_t rank) const {
  std::vector<TensorSpec> specs{{a_name(), {rank, in}}};
  for (const Part& part : parts) specs.push_back({part.b_name(), {part.rows.size(), rank}});
  return specs;
}

std::vector<PeftModule> detail::peft_modules(const ModelConfig& config) {
  const std::unique_ptr<LanguageModel> model = config.build();
  const ModelFamily& family = config.definition();
  std::vector<PeftModule> modules;
  const Linear* router = nullptr;
  for (const auto& [path, module] : model->named_modules()) {
    if (const auto* mixture = dynamic_cast<const MixtureOfExperts*>(module)) router = &mixture->gate;
    const auto* layer = dynamic_cast<const Linear*>(module);
    if (layer == nullptr || layer == router) continue;
    const StoredName weight = hugging_face_name(family, path + ".weight");
    const std::string name = weight.name.substr(0, weight.name.rfind('.'));
    const Shape& shape = layer->weight.shape();
    auto found = std::ranges::find(modules, name, &PeftModule::name);
    const int64_t first = found == modules.end() ? 0 : found->out();
    if (found == modules.end()) found = modules.insert(found, {name, shape[1], weight.transposed});
    found->parts.push_back({path, {first, first + shape[0]}});
  }
  return modules;
}

std::vector<PeftModule> detail::peft_modules(const ModelConfig& config, const AdapterConfig& adapter) {
  check(!adapter.modules.empty(), "LoRA: the AdapterConfig names no modules; adapter_modules lists them.");
  std::set<std::string> wanted(adapter.modules.begin(), adapter.modules.end());
  std::vector<PeftModule> modules = peft_modules(config);
  std::erase_if(modules, [&](const PeftModule& module) { return wanted.erase(module.name) == 0; });
  if (!wanted.empty()) fail("LoRA: the model has no linear layer \"{}\".", *wanted.begin());
  return modules;
}

bool AdapterConfig::operator==(const AdapterConfig& other) const {
  return lora.rank == other.lora.rank && lora.scale() == other.lora.scale() && modules == other.modules;
}

std::vector<std::string> adapter_modules(const ModelConfig& config, const std::vector<std::string>& patterns) {
  const std::vector<PeftModule> all = peft_modules(config);
  std::vector<std::string> whole_patterns;
  if (patterns == std::vector<std::string>{"all-linear"}) return adapter_modules(config, {});  // PEFT's word for them.
  if (patterns.empty()) whole_patterns.push_back(config.build()->plan({}).blocks + ".**");
  for (const std::string& pattern : patterns) {
    const std::string& whole = whole_patterns.emplace_back("**." + pattern);
    if (!pattern.empty() && std::ranges::any_of(all, [&](const auto& module) { return is_named_by(module, whole); }))
      continue;
    std::set<std::string> last_names;
    for (const PeftModule& module : all) last_names.insert(module.name.substr(module.name.rfind('.') + 1));
    fail("LoRA: \"{}\" matches no linear layer. Their paths are like {}, and end in one of {}.{}", pattern,
         all.front().name, fmt::format("{}", fmt::join(last_names, ", ")),
         config.experts > 0 ? " Experts and their routers take no adapters." : "");
  }
  std::vector<std::string> names;
  for (const PeftModule& module : all) {
    if (std::ranges::any_of(whole_patterns, [&](const auto& pattern) { return is_named_by(module, pattern); }))
      names.push_back(module.name);
  }
  return names;
}

void check_can_merge(const ModelConfig& config, const AdapterConfig& adapter) {
  const std::vector<TensorSpec> tensors = config.tensors();
  for (const PeftModule& module : peft_modules(config, adapter)) {
    check(std::ranges::count(tensors, module.parts.front().path + ".weight", &TensorSpec::name) > 0,
          "the adapter on {} can't be merged, since its weight is tied to another; export the adapter by itself.",
          module.name);
  }
}

void add_adapter(LanguageModel& model, const ModelConfig& config, const AdapterConfig& adapter) {
  const std::vector<PeftModule> modules = peft_modules(config, adapter);
  std::vector<std::string> paths;
  for (const PeftModule& module : modules) {
    for (const PeftModule::Part& part : module.parts) paths.push_back(part.path);
  }
  add_lora(model, paths, adapter.lora);
  const auto a_of = [&](const PeftModule::Part& part) -> Parameter& {
    return dynamic_cast<Linear&>(model.get_submodule(part.path)).lora_a;
  };
  for (const PeftModule& module : modules) {
    for (const PeftModule::Part& part : std::span(module.parts).subspan(1)) a_of(part) = a_of(module.parts.front());
  }
}

}  // namespace weft
