#include "weft/models/tensor_map.h"

#include "weft/train/io/tensor_store.h"

namespace weft::detail {

StoredName hugging_face_name(const ModelFamily& family, const std::string& path, FolderLayout layout) {
  if (path_matches("lm_head.**", path)) return {path};
  const Naming naming = layout.other_names ? family.other_stored_name : family.stored_name;
  StoredName stored = naming != nullptr ? naming(path) : StoredName{path};
  if (!layout.bare) stored.name.insert(0, family.prefix);
  return stored;
}

TensorMap::TensorMap(const ModelConfig& config, DType dtype, FolderLayout layout) {
  const ModelFamily& family = config.definition();
  std::map<std::string, size_t> index_of;
  for (const TensorSpec& parameter : config.tensors()) {
    const StoredName stored = hugging_face_name(family, parameter.name, layout);
    Place& place = places[parameter.name] = {stored};
    if (stored.unstacked) {
      for (int64_t index = 0; index < parameter.shape[0]; ++index) {
        std::string& name = place.parts.emplace_back(stored.name);
        name.replace(name.find('*'), 1, std::to_string(index));
        tensors.push_back({name, {parameter.shape.begin() + 1, parameter.shape.end()}, dtype});
      }
      continue;
    }
    const size_t own_dim = row_dim(parameter.shape.size()), joined_dim = stored.transposed ? 1 : own_dim;
    const auto [index, is_new] = index_of.emplace(stored.name, tensors.size());
    if (is_new) {
      tensors.push_back({stored.name, parameter.shape, dtype});
      std::swap(tensors.back().shape[own_dim], tensors.back().shape[joined_dim]);
      tensors.back().shape[joined_dim] = 0;
    }
    int64_t& rows = tensors[index->second].shape[joined_dim];
    place.rows = {rows, rows + parameter.shape[own_dim]};
    rows = place.rows.end;
  }
}

}  // namespace weft::detail
