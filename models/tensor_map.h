#pragma once

#include <map>

#include "weft/models/family.h"

namespace weft::detail {

inline constexpr const char* kHeadPath = "lm_head.weight";

/// What transformers calls the parameter or module at `path`. A model that was saved without its head is `bare`: its
/// names have no prefix.
StoredName hugging_face_name(const ModelFamily& family, const std::string& path, bool bare = false);

/// Where each of a model's parameters lies among the tensors of a Hugging Face folder.
struct TensorMap {
  TensorMap(const ModelConfig& config, DType dtype, bool bare = false);

  struct Place : StoredName {
    Range rows;  ///< Of the tensor, or of its transpose.
  };

  std::vector<TensorSpec> tensors;      ///< As the folder has them. The first is the table of tokens.
  std::map<std::string, Place> places;  ///< By the parameter's path.
};

}  // namespace weft::detail
