#include "weft/models/export.h"

#include <fnmatch.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <filesystem>
#include <set>

#include "weft/models/byte_tokenizer.h"
#include "weft/models/config_json.h"
#include "weft/models/host_adapter.h"
#include "weft/models/llama_json.h"
#include "weft/models/source_files.h"
#include "weft/models/tensor_map.h"
#include "weft/runtime/error.h"
#include "weft/train/checkpoint/checkpoint.h"
#include "weft/train/checkpoint/state.h"
#include "weft/train/io/checksum.h"
#include "weft/train/io/convert.h"
#include "weft/train/io/json.h"
#include "weft/train/shared_error.h"

namespace weft {

using namespace detail;

namespace {

/// Whether an export keeps weights under this name.
bool holds_weights(const std::string& name) {
  return name == kWeightsIndexFile || name == kWeightsFile ||
         fnmatch("model-????\?-of-?????.safetensors", name.c_str(), 0) == 0;
}

std::string checksum_of(const std::string& contents) {
  Checksum checksum;
  checksum.add(contents);
  return checksum.hex();
}

/// By name, those that the model or the adapter in `folder` records of the files beside it.
StringMap recorded_checksums(const std::string& folder) {
  StringMap checksums;
  if (const std::string config = folder + "/" + kConfigFile; is_file(config)) {
    const JsonField files = JsonField::parse(read_file(config, kMaxConfigBytes), config)[kExportedFilesKey];
    if (!files) return {};
    for (const auto& [name, checksum] : files.members()) checksums[name] = checksum.string();
  } else if (const std::string adapter = folder + "/" + kAdapterWeightsFile; is_file(adapter)) {
    const SafetensorsFile file(adapter);
    for (const auto& [key, checksum] : file.metadata) {
      if (key.starts_with(kExportedFilePrefix)) checksums[key.substr(std::strlen(kExportedFilePrefix))] = checksum;
    }
  }
  return checksums;
}

/// A Hugging Face folder in the making. Nothing in it changes before `commit`.
class FolderWriter {
 public:
  FolderWriter(const ModelConfig& config, std::string folder, const ExportOptions& options)
      : folder_(std::move(folder)), files_(options.files), map_(config, options.dtype), dtype_(options.dtype) {
    prepare_export_folder(folder_);
    earlier_files_ = exported_files(folder_);
    complete_files(files_);
    std::string& config_json = files_.at(kConfigFile);
    std::erase_if(files_, [&](const auto& file) { return is_the_users(file.first); });

    StringMap checksums;
    for (const auto& [name, contents] : files_) {
      check(is_inner_path(name), "export: no file can be named \"{}\".", name);
      if (name != kConfigFile) checksums[name] = checksum_of(contents);
    }
    config_json = with_config_flag(config.to_json(options.dtype, config_json), kExportedKey, true);
    config_json = with_config_map(config_json, kExportedFilesKey, checksums);
    open_shards(options.shard_bytes);
  }

  /// Stores a region of the parameter at `path`.
  void write(const std::string& path, Region region, const std::byte* elements) {
    const TensorMap::Place& place = map_.places.at(path);
    if (place.unstacked) return write_unstacked(place, region, elements);
    SafetensorsWriter& writer = writers_[shard_of_.at(place.name)];
    Range& rows = region[row_dim(region.size())];
    rows = {place.rows.begin + rows.begin, place.rows.begin + rows.end};
    if (!place.transposed) return writer.write(place.name, region, elements);
    std::vector<std::byte> turned(product(shape_of(region)) * size_of(dtype_));
    transpose_elements(region, elements, turned.data(), size_of(dtype_));
    writer.write(place.name, {region[1], region[0]}, turned.data());
  }

  void commit() {
    for (const SafetensorsWriter& writer : writers_) writer.finish();
    // A crash from here on may leave files missing, but never a mixture of two models that loads.
    const bool single_swap = writers_.size() == 1 && !is_file(folder_ + "/" + kWeightsIndexFile);
    for (const std::string& name : list_folder(folder_)) {
      if (holds_weights(name) && !(single_swap && name == kWeightsFile)) remove_path(folder_ + "/" + name);
    }
    replace_files(folder_, earlier_files_, files_);
    for (SafetensorsWriter& writer : writers_) writer.commit();
    sync_folder(folder_);
  }

 private:
  void write_unstacked(const TensorMap::Place& place, const Region& region, const std::byte* elements) {
    const Region within(region.begin() + 1, region.end());
    for (int64_t index = region[0].begin; index < region[0].end; ++index) {
      writers_[shard_of_.at(place.parts[index])].write(place.parts[index], within, elements);
      elements += product(shape_of(within)) * size_of(dtype_);
    }
  }

  /// Whether the user has written a file of this name, such as a README, which the model doesn't need replaced.
  bool is_the_users(const std::string& name) const {
    return !affects_loading(name) && !earlier_files_.contains(name) && is_file(folder_ + "/" + name);
  }

  void open_shards(int64_t shard_bytes) {
    std::vector<std::vector<TensorSpec>> shards;
    int64_t total = 0, filled = 0;
    for (const TensorSpec& tensor : map_.tensors) {
      if (shards.empty() || filled + tensor.bytes() > shard_bytes) {
        shards.emplace_back();
        filled = 0;
      }
      shard_of_[tensor.name] = shards.size() - 1;
      shards.back().push_back(tensor);
      filled += tensor.bytes();
      total += tensor.bytes();
    }

    const auto file_name = [&](size_t shard) -> std::string {
      return shards.size() == 1 ? kWeightsFile
                                : fmt::format("model-{:05}-of-{:05}.safetensors", shard + 1, shards.size());
    };
    for (size_t shard = 0; shard < shards.size(); ++shard)
      writers_.emplace_back(folder_ + "/" + file_name(shard), shards[shard]);
    if (shards.size() == 1) return;
    std::string map;
    for (const auto& [name, shard] : shard_of_) {
      map += fmt::format("{}\n    \"{}\": \"{}\"", map.empty() ? "" : ",", name, file_name(shard));
    }
    files_[kWeightsIndexFile] =
        fmt::format("{{\n  \"metadata\": {{\"total_size\": {}}},\n  \"weight_map\": {{{}\n  }}\n}}\n", total, map);
  }

  std::string folder_;
  StringMap files_;
  TensorMap map_;
  DType dtype_;
  std::set<std::string> earlier_files_;
  std::map<std::string, size_t> shard_of_;
  std::deque<SafetensorsWriter> writers_;
};

/// Takes weights to a FolderWriter from a mesh or from files, and on the way merges any adapter into them.
class WeightFeed {
 public:
  template <class Weights>
  WeightFeed(const ModelConfig& config, const Weights& weights, const ExportOptions& options) : options_(options) {
    if (!options.merge) return;
    check_can_merge(config, *options.merge);
    adapter_.emplace(config, *options.merge, weights);
  }

  /// The type in which `write` takes elements.
  DType dtype() const { return adapter_ ? DType::f32 : options_.dtype; }

  void write(FolderWriter& writer, const std::string& path, const Region& region, const std::byte* elements) const {
    if (!adapter_) return writer.write(path, region, elements);
    std::vector<float> values(product(shape_of(region)));
    std::memcpy(values.data(), elements, values.size() * sizeof(float));
    adapter_->merge_into(path, region, values);
    writer.write(path, region, converted(values, options_.dtype).data());
  }

  void copy(FolderWriter& writer, const TensorStore& store, const TensorSpec& spec) const {
    store.read_in_parts(spec.name, whole_region(spec.shape), dtype(),
                        [&](const Region& part, std::span<const std::byte> elements) {
                          write(writer, spec.name, part, elements.data());
                        });
  }

 private:
  const ExportOptions& options_;
  std::optional<HostAdapter> adapter_;
};

}  // namespace

bool detail::names_a_model(const std::string& name) {
  return name == kConfigFile || holds_weights(name) || name.starts_with("pytorch_model") ||
         (name.starts_with("model") && name.ends_with(".safetensors"));
}

bool detail::names_an_adapter(const std::string& name) {
  return name == kAdapterConfigFile || name.starts_with("adapter_model.");
}

void detail::complete_files(StringMap& files) {
  const std::string& config_json = files.try_emplace(kConfigFile, "{}").first->second;
  if (config_flag(config_json, kReadsBytesKey) && !has_vocabulary(files)) add_byte_tokenizer(files);
}

std::set<std::string> detail::exported_files(const std::string& folder) {
  std::set<std::string> names;
  for (const auto& [name, checksum] : recorded_checksums(folder)) {
    const std::string path = fmt::format("{}/{}", folder, name);
    if (is_inner_path(name) && is_file(path) && checksum == Checksum().add(MappedFile(path)).hex()) names.insert(name);
  }
  return names;
}

void detail::replace_files(const std::string& folder, const std::set<std::string>& earlier, const StringMap& files) {
  for (const std::string& name : earlier) {
    if (!files.contains(name)) remove_path(fmt::format("{}/{}", folder, name));
  }
  for (const auto& [name, contents] : files) {
    const std::filesystem::path path = fmt::format("{}/{}", folder, name);
    make_folder(path.parent_path());
    write_file(path, contents);
  }
}

bool detail::matters_to_an_export(const std::string& name) {
  return names_a_model(name) || affects_loading(name) || name == Manifest::kFileName || name.starts_with("adapter_") ||
         name.ends_with(".partial");
}

std::vector<std::string> detail::users_files_replaced(const std::string& folder, StringMap files) {
  complete_files(files);
  const std::set<std::string> exported = exported_files(folder);
  std::vector<std::string> names;
  for (const auto& [name, contents] : files) {
    const std::string path = fmt::format("{}/{}", folder, name);
    if (name == kConfigFile || !affects_loading(name) || exported.contains(name) || !is_file(path)) continue;
    if (MappedFile(path).head(std::ssize(contents) + 1) != contents) names.push_back(name);
  }
  return names;
}

void prepare_export_folder(const std::string& folder) {
  make_folder(folder);
  check(!is_file(folder + "/" + Manifest::kFileName),
        "{} is a checkpoint, which an export would damage; choose another folder.", folder);
  refuse_adapter_in(folder);
  if (std::ranges::none_of(list_folder(folder), names_a_model)) return;
  const std::string config = folder + "/" + kConfigFile;
  check(is_file(config) && config_flag(read_file(config, kMaxConfigBytes), kExportedKey),
        "{} holds a model or config.json that weft didn't export, and won't overwrite; choose another folder.", folder);
}

void export_model(const ModelConfig& config, const StateDict& weights, const std::string& folder,
                  const ExportOptions& options) {
  check(!weights.empty(), "export: no weights are given.");
  StateDict exported;
  std::vector<TensorSpec> from_base;
  for (const TensorSpec& spec : config.tensors()) {
    const auto found = weights.find(spec.name);
    if (found == weights.end() && options.base) {
      options.base->require(from_base.emplace_back(spec));
      continue;
    }
    check(found != weights.end() && found->second.shape() == spec.shape,
          "export: the config has a weight \"{}\" of shape {}, and the model doesn't.", spec.name,
          to_string(spec.shape));
    exported.insert(*found);
  }
  const DeviceMesh ranks = weights.begin()->second.mesh();
  const WeightFeed feed(config, weights, options);
  std::optional<FolderWriter> writer;
  share_errors(ranks, "starting the export", [&] {
    if (ranks.rank() == 0) writer.emplace(config, folder, options);
  });
  // After a failed write rank 0 still takes the rest, so that the ranks stay in step and can save the weights
  // elsewhere.
  std::exception_ptr failure;
  stream_to_first_rank(exported, feed.dtype(),
                       [&](const std::string& path, const Region& region, const std::byte* elements) {
                         try {
                           if (!failure) feed.write(*writer, path, region, elements);
                         } catch (const Error&) {
                           failure = std::current_exception();
                         }
                       });
  share_errors(ranks, "export", [&] {
    if (failure) std::rethrow_exception(failure);
    if (!writer) return;
    for (const TensorSpec& spec : from_base) feed.copy(*writer, *options.base, spec);
    writer->commit();
  });
}

void export_model(const ModelConfig& config, const TensorStore& weights, const std::string& folder,
                  const ExportOptions& options) {
  const std::vector<TensorSpec> tensors = config.tensors(options.dtype);
  const auto store_of = [&](const TensorSpec& spec) -> const TensorStore& {
    return options.base && !weights.contains(spec.name) ? *options.base : weights;
  };
  for (const TensorSpec& spec : tensors) store_of(spec).require(spec);
  const WeightFeed feed(config, weights, options);
  FolderWriter writer(config, folder, options);
  for (const TensorSpec& spec : tensors) feed.copy(writer, store_of(spec), spec);
  writer.commit();
}

void export_llama(const LlamaConfig& config, const StateDict& weights, const std::string& folder,
                  const ExportOptions& options) {
  export_model(ModelConfig::parse(llama_config_json(config), kConfigFile), weights, folder, options);
}

void export_llama(const LlamaConfig& config, const TensorStore& weights, const std::string& folder,
                  const ExportOptions& options) {
  export_model(ModelConfig::parse(llama_config_json(config), kConfigFile), weights, folder, options);
}

}  // namespace weft
