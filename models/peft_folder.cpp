// Reads and writes PEFT's folders, for models/adapter.h.

#include <algorithm>
#include <set>

#include "weft/models/config_json.h"
#include "weft/models/export.h"
#include "weft/models/host_adapter.h"
#include "weft/models/peft_config.h"
#include "weft/models/source_files.h"
#include "weft/runtime/error.h"
#include "weft/train/checkpoint/checkpoint.h"
#include "weft/train/io/checksum.h"
#include "weft/train/io/convert.h"
#include "weft/train/shared_error.h"

namespace weft {

using namespace detail;

namespace {

std::string peft_key(const PeftModule& module, const char* matrix) {
  return fmt::format("base_model.model.{}.{}.weight", module.name, matrix);
}

/// With a config.json, transformers would take the folder for a whole model.
StringMap files_beside_an_adapter(StringMap files) {
  complete_files(files);
  std::erase_if(files, [](const auto& file) {
    return file.first == kConfigFile || !affects_loading(file.first) || !is_inner_path(file.first);
  });
  return files;
}

/// PEFT would put the saved weight `key` in the place of the head's, so it may be passed over only if the two are
/// equal.
void check_is_the_models_head(const TensorStore& saved, const std::string& key, const ModelConfig& config,
                              const std::optional<TensorStore>& base) {
  check(base.has_value(), "{} also holds the model's own \"{}\"; give open_adapter the model's weights to compare.",
        saved.source(), key);
  const std::unique_ptr<LanguageModel> model = config.build();
  const std::vector<Named<Parameter>> parameters = model->named_parameters();
  const auto& [name, head] = *std::ranges::find(parameters, model->lm_head.weight, &Named<Parameter>::item);
  saved.require({key, head.shape()});
  if (base->names().empty()) return;
  // A model that was loaded in bf16 saves its weight so.
  const DType dtype = saved.holds_f32(key) ? DType::f32 : DType::bf16;
  std::vector<std::byte> original;
  saved.read_in_parts(key, whole_region(head.shape()), dtype,
                      [&, &own = name](const Region& part, std::span<const std::byte> values) {
                        original.resize(values.size());
                        base->read(own, part, original.data(), dtype);
                        check(std::ranges::equal(values, original),
                              "{} has other values in \"{}\" than the model has. Give the model that the adapter was "
                              "trained on, or merge "
                              "it with PEFT's merge_and_unload.",
                              saved.source(), key);
                      });
}

void write_adapter(const ModelConfig& config, const AdapterConfig& adapter, const HostAdapter& host,
                   const std::string& folder, const AdapterExportOptions& options) {
  prepare_adapter_folder(folder);
  const int64_t rank = adapter.lora.rank;
  std::vector<TensorSpec> tensors;
  for (const PeftModule& module : host.modules()) {
    tensors.push_back({peft_key(module, Linear::kLoraA), {rank, module.in}, options.dtype});
    tensors.push_back({peft_key(module, Linear::kLoraB), {module.out(), rank}, options.dtype});
  }
  StringMap metadata = options.metadata;
  metadata[kExportedKey] = "true";
  const StringMap files = files_beside_an_adapter(options.files);
  for (const auto& [name, contents] : files) metadata[kExportedFilePrefix + name] = Checksum().add(contents).hex();
  SafetensorsWriter writer(folder + "/" + kAdapterWeightsFile, tensors, metadata);
  const auto write = [&](const std::string& key, const Region& region, const std::string& name) {
    writer.write(key, region, converted(host.values(name), options.dtype).data());
  };
  for (const PeftModule& module : host.modules()) {
    write(peft_key(module, Linear::kLoraA), whole_region({rank, module.in}), module.a_name());
    for (const PeftModule::Part& part : module.parts)
      write(peft_key(module, Linear::kLoraB), {part.rows, {0, rank}}, part.b_name());
  }
  writer.finish();

  // A crash from here on may leave the config missing, but never one adapter's settings beside another's weights.
  const std::string config_path = folder + "/" + kAdapterConfigFile;
  const std::string config_json = peft_config_json(config, adapter, options.base_model);
  if (is_file(config_path) && read_file(config_path, kMaxConfigBytes) != config_json) remove_path(config_path);
  replace_files(folder, exported_files(folder), files);
  writer.commit();
  write_file(config_path, config_json);
  sync_folder(folder);
}

}  // namespace

AdapterSource open_adapter(const std::string& folder, const ModelConfig& config,
                           const std::optional<TensorStore>& base) {
  const std::string config_path = folder + "/" + kAdapterConfigFile, weights_path = folder + "/" + kAdapterWeightsFile;
  check(is_file(config_path), "{} is not a PEFT adapter's folder, with an {}. `weft export` makes one from a run.",
        folder, kAdapterConfigFile);
  check(is_file(weights_path), "{} has no {}; weights in adapter_model.bin must first be saved again by PEFT.", folder,
        kAdapterWeightsFile);
  const SafetensorsFile file(weights_path);
  AdapterSource source{.weights = TensorStore(weights_path)};
  TensorStore& store = source.weights;
  for (const auto& [name, entry] : file.entries) {
    check(config.experts == 0 || !(path_matches("**.experts.**", name) || path_matches("**.gate.**", name)),
          "{} has the tensor \"{}\", but weft has no adapters on experts or their routers. Merge this one with PEFT's "
          "merge_and_unload, and train the result.",
          weights_path, name);
    store.add(file, name);
  }

  std::vector<PeftModule> modules = peft_modules(config);
  std::erase_if(modules, [&](const PeftModule& module) { return !store.contains(peft_key(module, Linear::kLoraA)); });
  for (const PeftModule& module : modules) source.config.modules.push_back(module.name);
  const PeftSettings settings =
      parse_peft_config(read_file(config_path, kMaxConfigBytes), config_path, source.config.modules);
  source.config.lora = settings.lora;
  source.dropout = settings.dropout;

  std::set<std::string> used;
  for (const PeftModule& module : modules) {
    const std::string a = peft_key(module, Linear::kLoraA), b = peft_key(module, Linear::kLoraB);
    store.require({a, {settings.lora.rank, module.in}});
    store.require({b, {module.out(), settings.lora.rank}});
    store.rename(a, module.a_name());
    for (const PeftModule::Part& part : module.parts) store.add_rows(part.b_name(), b, part.rows, /*transposed=*/false);
    store.erase(b);
    used.insert({a, b});
    if (const std::string own = peft_key(module, "base_layer"); store.contains(own) && module.name == "lm_head") {
      check_is_the_models_head(store, own, config, base);
      store.erase(own);
      used.insert(own);
    }
  }
  for (const auto& [name, entry] : file.entries) {
    check(used.contains(name),
          "{} has the tensor \"{}\", which is no LoRA matrix of this model's linear layers. Give the model that the "
          "adapter was trained on, or merge it with PEFT's merge_and_unload.",
          weights_path, name);
  }
  check(!modules.empty(), "{} has no tensors.", weights_path);
  return source;
}

void prepare_adapter_folder(const std::string& folder) {
  make_folder(folder);
  check(!is_file(folder + "/" + Manifest::kFileName),
        "{} is a checkpoint, which an export would damage; choose another folder.", folder);
  const std::vector<std::string> names = list_folder(folder);
  check(std::ranges::none_of(names, names_a_model),
        "{} holds a model or config.json, and an adapter needs a folder of its own; choose another.", folder);
  const std::string weights = folder + "/" + kAdapterWeightsFile;
  const bool is_ours = is_file(weights) && SafetensorsFile(weights).metadata.contains(kExportedKey);
  check(is_ours || std::ranges::none_of(names, names_an_adapter),
        "{} holds an adapter that weft didn't export, and won't overwrite; choose another folder.", folder);
}

void export_adapter(const ModelConfig& config, const AdapterConfig& adapter, const StateDict& weights,
                    const std::string& folder, const AdapterExportOptions& options) {
  const HostAdapter host(config, adapter, weights);
  const DeviceMesh ranks = weights.begin()->second.mesh();
  share_errors(ranks, "export", [&] {
    if (ranks.rank() == 0) write_adapter(config, adapter, host, folder, options);
  });
}

void export_adapter(const ModelConfig& config, const AdapterConfig& adapter, const TensorStore& weights,
                    const std::string& folder, const AdapterExportOptions& options) {
  write_adapter(config, adapter, HostAdapter(config, adapter, weights), folder, options);
}

}  // namespace weft
