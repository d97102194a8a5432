#include "weft/models/tensor_map.h"

namespace weft::detail {

StoredName hugging_face_name(const ModelFamily& family, const std::string& path, bool bare) {
  if (path_matches("lm_head.**", path)) return {path};
  StoredName stored = family.stored_name != nullptr ? family.stored_name(path) : StoredName{path};
  if (!bare) stored.name.insert(0, family.prefix);
  return stored;
}

TensorMap::TensorMap(const ModelConfig& config, DType dtype, bool bare) {
  const ModelFamily& family = config.definition();
  std::map<std::string, size_t> index_of;
  for (const TensorSpec& parameter : config.tensors()) {
    const StoredName stored = hugging_face_name(family, parameter.name, bare);
    const size_t joined_dim = stored.transposed ? 1 : 0;
    const auto [index, is_new] = index_of.emplace(stored.name, tensors.size());
    if (is_new) {
      tensors.push_back({stored.name, parameter.shape, dtype});
      std::swap(tensors.back().shape[0], tensors.back().shape[joined_dim]);
      tensors.back().shape[joined_dim] = 0;
    }
    int64_t& rows = tensors[index->second].shape[joined_dim];
    places[parameter.name] = {stored, {rows, rows + parameter.shape[0]}};
    rows += parameter.shape[0];
  }
}

}  // namespace weft::detail
