#pragma once

#include "weft/cli/run/outputs.h"
#include "weft/models/export.h"

namespace weft::cli {

/// Which run an export came from, and when. Its config.json records this.
struct ExportMark {
  std::string run;
  int64_t step = 0;
};

/// Nothing if the folder holds no export with a mark.
std::optional<ExportMark> mark_in(const std::string& folder);

/// What a command may replace in its export's folder.
struct ExportRights {
  bool overwrite = false;  ///< Any export of weft's, and the user's files beside it.
  /// An export of the run with this id, unless that is empty, of this step or an earlier one.
  ExportMark own;
  std::optional<TensorStore> weights;  ///< An export of these very weights, since nothing is lost with it.
};

/// Claims the folder and its room on the disk, for an export with these `files`. Throws if it holds anything that the
/// export would replace and the `rights` don't cover.
void claim_export(Outputs& outputs, const NamedPath& folder, const ModelConfig& config, DType dtype,
                  const StringMap& files, const ExportRights& rights);

/// The options for an export of `files`, with the mark in its config.json.
ExportOptions marked_export(DType dtype, StringMap files, const ExportMark& mark);

/// `weft export`.
void export_checkpoint(const std::string& path, const std::string& folder, std::optional<DType> dtype, bool overwrite);

}  // namespace weft::cli
