#include "weft/models/hugging_face.h"

#include <algorithm>
#include <set>

#include "weft/models/config_json.h"
#include "weft/models/presets.h"
#include "weft/runtime/error.h"
#include "weft/train/checkpoint/checkpoint.h"
#include "weft/train/io/json.h"

namespace weft {
namespace {

constexpr int64_t kMaxIndexBytes = 64 << 20, kMaxTokenizerBytes = 256 << 20;
const char* const kEmbeddingPath = "embed_tokens.weight";
const char* const kHeadPath = "lm_head.weight";

/// Every tensor in the folder, by its name there.
TensorStore open_weight_files(const std::string& folder) {
  TensorStore store(folder);
  if (const std::string path = folder + "/" + kWeightsFile; is_file(path)) {
    const SafetensorsFile file(path);
    for (const auto& [name, entry] : file.entries) store.add(file, name);
    return store;
  }
  const std::string index = folder + "/" + kWeightsIndexFile;
  check(
      is_file(index),
      "{0} has neither {1} nor {2}. For fresh weights give {0}/config.json; weights in pytorch_model.bin must first be "
      "saved again by transformers.",
      folder, kWeightsFile, kWeightsIndexFile);
  std::map<std::string, SafetensorsFile> files;
  for (const auto& [name, field] : JsonField::parse(read_file(index, kMaxIndexBytes), index)["weight_map"].members()) {
    if (!is_plain_name(field.string())) field.refuse("the shards must lie beside their index");
    store.add(files.try_emplace(field.string(), folder + "/" + field.string()).first->second, name);
  }
  return store;
}

/// Writers keep either of two tied tensors, or both.
void keep_one_of_tied_pair(TensorStore& store, const TensorSpec& embedding) {
  if (!store.contains(kHeadPath)) return;
  if (!store.contains(embedding.name)) return store.rename(kHeadPath, embedding.name);
  store.require(embedding);
  store.require({kHeadPath, embedding.shape});
  check(store.fingerprint({kHeadPath}) == store.fingerprint({embedding.name}),
        "{}: config.json ties {} to {}, but they differ; set \"tie_word_embeddings\" to false.", store.source(),
        kHeadPath, embedding.name);
  store.erase(kHeadPath);
}

}  // namespace

std::vector<TensorSpec> llama_tensors(const LlamaConfig& config, DType dtype) {
  std::vector<TensorSpec> tensors;
  const auto add = [&](const std::string& module, const Shape& shape, bool bias = false) {
    tensors.push_back({module + ".weight", shape, dtype});
    if (bias) tensors.push_back({module + ".bias", {shape[0]}, dtype});
  };
  const int64_t hidden = config.hidden_size, inner = config.intermediate_size;
  const int64_t queries = config.heads * config.head_dim, keys = config.kv_heads * config.head_dim;

  add("embed_tokens", {config.vocab_size, hidden});
  for (int64_t index = 0; index < config.layers; ++index) {
    const std::string layer = fmt::format("layers.{}.", index);
    add(layer + "input_layernorm", {hidden});
    add(layer + "self_attn.q_proj", {queries, hidden}, config.qkv_bias);
    add(layer + "self_attn.k_proj", {keys, hidden}, config.qkv_bias);
    add(layer + "self_attn.v_proj", {keys, hidden}, config.qkv_bias);
    add(layer + "self_attn.o_proj", {hidden, queries}, config.output_bias);
    if (config.qk_norm) {
      add(layer + "self_attn.q_norm", {config.head_dim});
      add(layer + "self_attn.k_norm", {config.head_dim});
    }
    add(layer + "post_attention_layernorm", {hidden});
    add(layer + "mlp.gate_proj", {inner, hidden}, config.mlp_bias);
    add(layer + "mlp.up_proj", {inner, hidden}, config.mlp_bias);
    add(layer + "mlp.down_proj", {hidden, inner}, config.mlp_bias);
  }
  add("norm", {hidden});
  if (!config.tie_embeddings) add("lm_head", {config.vocab_size, hidden});
  return tensors;
}

std::string hugging_face_name(const std::string& path) { return path == kHeadPath ? path : "model." + path; }

bool travels_with_weights(std::string_view name) {
  constexpr std::string_view kNames[] = {
      "special_tokens_map.json", "added_tokens.json",     "vocab.json", "merges.txt", "tekken.json",
      "tokenizer_config.json",   "generation_config.json"};
  return name.starts_with("tokenizer.") || name.starts_with("chat_template.") || std::ranges::count(kNames, name) > 0;
}

void LlamaSource::add_files_from(const std::string& folder) {
  for (const std::string& name : list_folder(folder)) {
    const std::string path = fmt::format("{}/{}", folder, name);
    if (travels_with_weights(name) && !is_folder(path)) files[name] = read_file(path, kMaxTokenizerBytes);
  }
}

bool LlamaSource::has_tokenizer() const {
  return files.contains("tokenizer.json") || files.contains("tokenizer.model") || files.contains("vocab.json") ||
         files.contains("tekken.json");
}

bool LlamaSource::reads_bytes() const {
  return !has_tokenizer() &&
         (!weights || config.vocab_size <= 256 || config_flag(files.at(kConfigFile), kReadsBytesKey));
}

TensorStore open_llama_weights(const std::string& folder, const LlamaConfig& config) {
  TensorStore store = open_weight_files(folder);
  const std::vector<TensorSpec> tensors = llama_tensors(config);
  // A model that was saved without its head has no "model." in its names.
  const bool bare = store.contains(kEmbeddingPath);
  const auto as_stored = [&](const TensorSpec& tensor) {
    return TensorSpec{bare ? tensor.name : hugging_face_name(tensor.name), tensor.shape};
  };
  if (config.tie_embeddings) keep_one_of_tied_pair(store, as_stored(tensors.front()));

  std::set<std::string> needed;
  for (const TensorSpec& tensor : tensors) {
    store.require(as_stored(tensor));
    needed.insert(as_stored(tensor).name);
  }
  for (const std::string& name : store.names()) {
    if (needed.contains(name)) continue;
    // Old releases of transformers saved RoPE's frequencies, and never read them back.
    check(name.ends_with("rotary_emb.inv_freq"),
          "{} has the tensor \"{}\", for which the model in its config.json has no place.", folder, name);
    store.erase(name);
  }
  for (const TensorSpec& tensor : tensors) store.rename(as_stored(tensor).name, tensor.name);
  return store;
}

LlamaSource open_llama(const std::string& folder_config_or_preset) {
  const std::string& name = folder_config_or_preset;
  const std::optional<std::string> preset = preset_config_json(name);
  const bool folder = is_folder(name) && (!preset || is_file(name + "/" + kConfigFile));
  check(folder || preset || is_file(name),
        "the model \"{}\" is no folder, file or preset ({}). A model on the Hugging Face Hub must be downloaded first: "
        "hf download NAME --local-dir FOLDER.",
        name, preset_names());
  check(!folder || (is_file(name + "/" + kConfigFile) && !is_file(name + "/" + Manifest::kFileName)),
        "{} is not a Hugging Face folder, with a config.json beside the weights. `weft export` makes one from a "
        "checkpoint.",
        name);
  check(!name.ends_with(".safetensors"), "{} is only the weights; give the folder that also has their config.json.",
        name);
  const std::string path = folder ? name + "/" + kConfigFile : name;
  const std::string text = preset && !is_file(path) ? *preset : read_file(path, kMaxConfigBytes);

  LlamaSource source{parse_llama_config(text, path), {{kConfigFile, text}}};
  if (!folder) return source;
  source.weights = open_llama_weights(name, source.config);
  source.add_files_from(name);
  return source;
}

}  // namespace weft
