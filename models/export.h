#pragma once

#include <set>

#include "weft/models/adapter.h"
#include "weft/models/hugging_face.h"
#include "weft/nn/module.h"

namespace weft {

struct ExportOptions {
  DType dtype = DType::bf16;
  /// The contents of the files to go with the weights, by path. Of a config.json, the other keys are kept.
  StringMap files;
  int64_t shard_bytes = 5'000'000'000;  ///< A larger model goes into several files, with an index.
  /// Has the weights that the export isn't given, such as frozen ones, which it holds in their full precision.
  std::optional<TensorStore> base;
  /// An adapter whose matrices are among the weights. It is merged into them, in f32, and rank 0 holds all of it.
  std::optional<AdapterConfig> merge;
};

/// Makes the folder. Throws if it can't be written to, or if it holds a checkpoint, an adapter, or a model or
/// config.json that weft didn't export.
void prepare_export_folder(const std::string& folder);

/// Writes a folder that transformers loads. An earlier export there stays whole until all the new weights are written.
/// Every rank calls this; rank 0 writes, and holds a few megabytes of weights at a time. A failure of the disk is
/// a SharedError.
void export_model(const ModelConfig& config, const StateDict& weights, const std::string& folder,
                  const ExportOptions& options = {});
/// The same for weights on disk, such as a checkpoint's, with no mesh.
void export_model(const ModelConfig& config, const TensorStore& weights, const std::string& folder,
                  const ExportOptions& options = {});

/// `export_model` with the config of a Llama.
void export_llama(const LlamaConfig& config, const StateDict& weights, const std::string& folder,
                  const ExportOptions& options = {});
void export_llama(const LlamaConfig& config, const TensorStore& weights, const std::string& folder,
                  const ExportOptions& options = {});

namespace detail {

/// Whether a folder's entry of this name is part of a whole model, or of a PEFT adapter.
bool names_a_model(const std::string& name);
bool names_an_adapter(const std::string& name);
/// Whether an export may write an entry of this name in its folder, or would be refused beside one.
bool matters_to_an_export(const std::string& name);
/// In an adapter's metadata, this and the name of a file beside it are the key of that file's checksum.
inline constexpr const char* kExportedFilePrefix = "weft_file:";
/// Adds the files that an export has though its source doesn't.
void complete_files(StringMap& files);
/// The files that the export in `folder` wrote beside its weights, and that nobody has changed since.
std::set<std::string> exported_files(const std::string& folder);
/// Writes `files`, and removes those of an `earlier` export that are not among them.
void replace_files(const std::string& folder, const std::set<std::string>& earlier, const StringMap& files);
/// The files in `folder` that the user wrote or changed, and that an export with these `files` would replace.
std::vector<std::string> users_files_replaced(const std::string& folder, StringMap files);

}  // namespace detail

}  // namespace weft
