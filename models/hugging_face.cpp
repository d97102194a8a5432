#include "weft/models/hugging_face.h"

#include <algorithm>
#include <cstring>
#include <set>

#include "weft/models/byte_tokenizer.h"
#include "weft/models/config_json.h"
#include "weft/models/llama_json.h"
#include "weft/models/presets.h"
#include "weft/models/source_files.h"
#include "weft/models/tensor_map.h"
#include "weft/runtime/error.h"
#include "weft/train/checkpoint/checkpoint.h"
#include "weft/train/io/json.h"

namespace weft {

using namespace detail;

namespace {

constexpr int64_t kMaxIndexBytes = 64 << 20;

/// Every tensor in the folder, by its name there.
TensorStore open_weight_files(const std::string& folder) {
  const std::string single = folder + "/" + kWeightsFile, index = folder + "/" + kWeightsIndexFile;
  check(
      is_file(single) || is_file(index),
      "{0} has neither {1} nor {2}. For fresh weights give {0}/config.json; weights in pytorch_model.bin must first be "
      "saved again by transformers.",
      folder, kWeightsFile, kWeightsIndexFile);
  std::map<std::string, std::string> shard_of;
  if (is_file(index)) {
    for (const auto& [name, field] :
         JsonField::parse(read_file(index, kMaxIndexBytes), index)["weight_map"].members()) {
      if (!is_plain_name(field.string())) field.refuse("the shards must lie beside their index");
      shard_of[name] = folder + "/" + field.string();
    }
  }

  if (is_file(single)) {
    for (const auto& [name, shard] : shard_of) {
      check(shard == single || !is_file(shard),
            "{} lies beside the shards that {} lists, so one of them is left over from another save. transformers "
            "would load {}; remove it, or else the shards and their index.",
            single, kWeightsIndexFile, kWeightsFile);
    }
    TensorStore store(single);
    const SafetensorsFile file(single);
    for (const auto& [name, entry] : file.entries) store.add(file, name);
    return store;
  }
  TensorStore store(index);
  std::map<std::string, SafetensorsFile> files;
  for (const auto& [name, shard] : shard_of) store.add(files.try_emplace(shard, shard).first->second, name);
  return store;
}

/// torch.compile, DDP, FSDP and activation checkpointing each wrap modules, and leave their own names in the paths.
void unwrap_names(TensorStore& store) {
  for (const std::string& name : store.names()) {
    std::string plain = "." + name;
    for (const char* wrapper : {"._orig_mod.", "._fsdp_wrapped_module.", "._checkpoint_wrapped_module.", ".module."}) {
      for (size_t at = 0; (at = plain.find(wrapper)) != std::string::npos;) plain.erase(at, std::strlen(wrapper) - 1);
    }
    plain.erase(0, 1);
    check(plain == name || !store.contains(plain), R"({} has both "{}" and "{}"; save the model again with only one.)",
          store.source(), name, plain);
    store.rename(name, plain);
  }
}

/// Writers keep either of two tied tensors, or both.
void keep_one_of_tied_pair(TensorStore& store, const TensorSpec& embedding) {
  if (!store.contains(kHeadPath)) return;
  if (!store.contains(embedding.name)) return store.rename(kHeadPath, embedding.name);
  store.require(embedding);
  store.require({kHeadPath, embedding.shape});
  std::vector<std::byte> head;
  const auto compare = [&](const Region& part, std::span<const std::byte> elements) {
    head.resize(elements.size());
    store.read(kHeadPath, part, head.data(), DType::f32);
    check(std::memcmp(head.data(), elements.data(), head.size()) == 0,
          "{}: config.json ties {} to {}, but they differ; set \"tie_word_embeddings\" to false.", store.source(),
          kHeadPath, embedding.name);
  };
  store.read_in_parts(embedding.name, whole_region(embedding.shape), DType::f32, compare);
  store.erase(kHeadPath);
}

/// Of a family's two layouts, the one that more of the folder's tensors belong to, so that errors use its names.
TensorMap map_that_suits(const TensorStore& store, const ModelConfig& config) {
  const ModelFamily& family = config.definition();
  const bool bare = store.contains(hugging_face_name(family, config.tensors().front().name, {.bare = true}).name);
  TensorMap usual(config, DType::f32, {.bare = bare});
  if (family.other_stored_name == nullptr) return usual;
  TensorMap other(config, DType::f32, {.bare = bare, .other_names = true});
  const auto found = [&](const TensorMap& map) {
    return std::ranges::count_if(map.tensors, [&](const TensorSpec& tensor) { return store.contains(tensor.name); });
  };
  return std::move(found(other) > found(usual) ? other : usual);
}

}  // namespace

bool ModelSource::has_tokenizer() const { return has_vocabulary(files); }

bool ModelSource::reads_bytes() const {
  if (has_tokenizer()) return has_byte_tokenizer(files);
  if (!weights || config_flag(files.at(kConfigFile), kReadsBytesKey)) return true;
  return config.vocab_size <= 256 && !JsonField::parse(files.at(kConfigFile), kConfigFile)[kTrainedTokensKey];
}

TensorStore open_model_weights(const std::string& folder, const ModelConfig& config) {
  TensorStore store = open_weight_files(folder);
  unwrap_names(store);
  const ModelFamily& family = config.definition();
  const TensorMap map = map_that_suits(store, config);
  if (!map.places.contains(kHeadPath)) keep_one_of_tied_pair(store, map.tensors.front());

  std::set<std::string> needed;
  for (const TensorSpec& tensor : map.tensors) {
    store.require(tensor);
    needed.insert(tensor.name);
  }
  const std::vector<std::string> stored = store.names();
  for (const std::string& name : stored) {
    const auto fits = [&](const char* pattern) { return path_matches(pattern, name); };
    check(needed.contains(name) || std::ranges::any_of(family.unread_buffers, fits),
          "{} has the tensor \"{}\", for which the model in its config.json has no place.", store.source(), name);
  }
  for (const auto& [path, place] : map.places) {
    place.unstacked ? store.add_stack(path, place.parts)
                    : store.add_rows(path, place.name, place.rows, place.transposed);
  }
  for (const std::string& name : stored) {
    if (!map.places.contains(name)) store.erase(name);
  }
  return store;
}

ModelSource open_model(const std::string& folder_config_or_preset, const std::vector<std::string>& others) {
  const std::string& name = folder_config_or_preset;
  const std::optional<std::string> preset = preset_config_json(name);
  const bool folder = is_folder(name) && (!preset || is_file(name + "/" + kConfigFile));
  check(folder || preset || is_file(name),
        "the model \"{}\" is no folder, file or preset ({}). A model on the Hugging Face Hub must be downloaded first: "
        "hf download NAME --local-dir FOLDER.",
        name, preset_names());
  if (folder) refuse_adapter_in(name);
  check(!folder || (is_file(name + "/" + kConfigFile) && !is_file(name + "/" + Manifest::kFileName)),
        "{} is not a Hugging Face folder, with a config.json beside the weights. `weft export` makes one from a "
        "checkpoint.",
        name);
  check(!name.ends_with(".safetensors"), "{} is only the weights; give the folder that also has their config.json.",
        name);
  const std::string path = folder ? name + "/" + kConfigFile : name;
  const std::string text = preset && !is_file(path) ? *preset : read_file(path, kMaxConfigBytes);

  ModelSource source{ModelConfig::parse(text, path), {{kConfigFile, text}}};
  if (!folder) return source;
  source.weights = open_model_weights(name, source.config);
  source.left_out = add_source_files(name, others, source.files);
  return source;
}

LlamaSource open_llama(const std::string& folder_config_or_preset) {
  ModelSource source = open_model(folder_config_or_preset);
  return {parse_llama_config(JsonField::parse(source.files.at(kConfigFile), folder_config_or_preset)),
          std::move(source.files), std::move(source.weights)};
}

}  // namespace weft
