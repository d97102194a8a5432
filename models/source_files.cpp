#include "weft/models/source_files.h"

#include <fnmatch.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <set>
#include <tuple>

#include "weft/models/config_json.h"
#include "weft/runtime/error.h"
#include "weft/train/io/claim.h"

namespace weft::detail {
namespace {

/// Every process holds these files, and every checkpoint.
constexpr int64_t kMostSourceBytes = 256 << 20, kMostSourceFiles = 2000;

bool matches_any(std::string_view name, std::initializer_list<const char*> patterns) {
  return std::ranges::any_of(patterns, [text = std::string(name)](const char* pattern) {
    return fnmatch(pattern, text.c_str(), FNM_PATHNAME) == 0;
  });
}

/// In any framework's format, or an optimizer's. Carried along, they would be those of before the training.
bool names_weights(std::string_view name) {
  return matches_any(name, {"*.safetensors", "*.index.json", "*model*.bin", "*weight*.bin", "optimizer*.bin", "*.pt",
                            "*.pth",         "*.ckpt",       "*.ckpt.*",    "*.distcp",     "*.h5",           "*.keras",
                            "*.msgpack",     "*.gguf",       "*.ggml",      "*.onnx",       "*.onnx?data*",   "*.ot",
                            "*.tflite",      "*.mlmodel",    "*.npz",       "*.nemo"});
}

bool names_vocabulary(std::string_view name) {
  return matches_any(
      name, {"tokenizer.json", "tokenizer.model*", "vocab.json", "vocab.txt", "tekken.json", "*.model", "*.tiktoken"});
}

/// Those in subfolders too, by their paths in `folder`.
std::vector<std::string> files_but_weights(const std::string& folder, const std::set<std::string>& others) {
  std::vector<std::string> names;
  for (std::vector<std::string> pending{""}; !pending.empty();) {
    const std::string prefix = pending.back(), here = fmt::format("{}/{}", folder, prefix);
    pending.pop_back();
    if (access(here.c_str(), R_OK | X_OK) != 0) continue;
    const std::vector<std::string> entries = list_folder(here);
    // Such a subfolder is another copy of the model, or a checkpoint.
    if (!prefix.empty() && std::ranges::any_of(entries, names_weights)) continue;
    for (const std::string& name : entries) {
      const std::string path = here + name;
      const bool hidden = name.starts_with('.') && name != ".gitattributes";
      if (hidden || names_weights(name) || matches_any(name, {Claim::kLockName, "*.partial", "__pycache__"})) continue;
      if (others.contains(resolved_path(path))) continue;
      if (is_file(path)) names.push_back(prefix + name);
      if (is_folder(path) && !std::filesystem::is_symlink(path)) pending.push_back(prefix + name + "/");
    }
  }
  return names;
}

bool can_be_named_in_json(std::string_view name) {
  int continuations = 0;
  for (const unsigned char byte : name) {
    if (((byte & 0xC0) == 0x80) != (continuations > 0)) return false;
    continuations = continuations > 0 ? continuations - 1 : (byte >= 0xC0) + (byte >= 0xE0) + (byte >= 0xF0);
  }
  return continuations == 0;
}

}  // namespace

std::vector<std::string> add_source_files(const std::string& folder, const std::vector<std::string>& others,
                                          StringMap& files) {
  std::set<std::string> resolved;
  for (const std::string& path : others) {
    if (!path.empty()) resolved.insert(resolved_path(path));
  }
  // What loading needs comes first, and then the smallest.
  std::set<std::tuple<bool, int64_t, std::string>> in_order;
  for (const std::string& name : files_but_weights(folder, resolved)) {
    in_order.emplace(!affects_loading(name), std::filesystem::file_size(std::filesystem::path(folder) / name), name);
  }
  std::vector<std::string> left_out;
  int64_t room = kMostSourceBytes;
  for (const auto& [optional, bytes, name] : in_order) {
    const std::string path = fmt::format("{}/{}", folder, name);
    const bool fits = bytes <= room && std::ssize(files) < kMostSourceFiles;
    if (!can_be_named_in_json(name) || (optional && (!fits || access(path.c_str(), R_OK) != 0))) {
      left_out.push_back(name);
    } else {
      files.try_emplace(name, read_file(path, kMostSourceBytes));
      room -= bytes;
    }
  }
  return left_out;
}

void add_files_for_loading(const std::string& folder, bool with_tokenizer, StringMap& files) {
  std::vector<std::string> names = list_folder(folder);
  if (const std::string templates = "additional_chat_templates/"; is_folder(folder + "/" + templates)) {
    for (const std::string& name : list_folder(fmt::format("{}/{}", folder, templates)))
      names.push_back(templates + name);
  }
  const auto add = [&](bool code) {
    for (const std::string& name : names) {
      const std::string path = fmt::format("{}/{}", folder, name);
      if (affects_loading(name) && name.ends_with(".py") == code && is_file(path))
        files.try_emplace(name, read_file(path, kMostSourceBytes));
    }
  };
  if (with_tokenizer) add(/*code=*/false);
  // The modules that auto_map names may import any that lie beside them.
  const auto names_code = [](const auto& file) {
    return file.first.ends_with("config.json") && file.second.find("\"auto_map\"") != std::string::npos;
  };
  if (std::ranges::any_of(files, names_code)) add(/*code=*/true);
}

bool affects_loading(std::string_view name) {
  return names_vocabulary(name) ||
         matches_any(name, {"config.json", "generation_config.json", "tokenizer.*", "tokenizer_config.json",
                            "special_tokens_map.json", "added_tokens.json", "merges.txt", "*.spm", "bpe.codes",
                            "chat_template.*", "additional_chat_templates/*", "*.py"});
}

bool has_vocabulary(const StringMap& files) {
  return std::ranges::any_of(files, [](const auto& file) { return names_vocabulary(file.first); });
}

void set_special_id(StringMap& files, const std::string& key, std::optional<int64_t> id) {
  for (const char* name : {"config.json", "generation_config.json"}) {
    if (files.contains(name)) files[name] = with_config_number(files[name], key.c_str(), id);
  }
}

void refuse_adapter_in(const std::string& folder) {
  for (const char* name : {"adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"}) {
    check(!is_file(fmt::format("{}/{}", folder, name)),
          "{} holds a PEFT adapter ({}), which transformers applies to the model's weights and weft would not. To "
          "train it, give it as --adapter, with its base as --model. Otherwise move the adapter's files away, or "
          "choose another folder.",
          folder, name);
  }
}

}  // namespace weft::detail
