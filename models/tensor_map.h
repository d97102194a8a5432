#pragma once

#include <map>

#include "weft/models/family.h"

namespace weft::detail {

inline constexpr const char* kHeadPath = "lm_head.weight";

/// How a folder departs from the names that an export has.
struct FolderLayout {
  bool bare = false;         ///< The model was saved without its head, so its names have no prefix.
  bool other_names = false;  ///< See ModelFamily::other_stored_name.
};

/// What transformers calls the parameter or module at `path`.
StoredName hugging_face_name(const ModelFamily& family, const std::string& path, FolderLayout layout = {});

/// Where each of a model's parameters lies among the tensors of a Hugging Face folder.
struct TensorMap {
  TensorMap(const ModelConfig& config, DType dtype, FolderLayout layout = {});

  struct Place : StoredName {
    Range rows;                      ///< Of the tensor, or of its transpose.
    std::vector<std::string> parts;  ///< If it is unstacked, the names of its tensors.
  };

  std::vector<TensorSpec> tensors;      ///< As the folder has them. The first is the table of tokens.
  std::map<std::string, Place> places;  ///< By the parameter's path.
};

}  // namespace weft::detail
