#pragma once

#include "weft/cli/run/export_contents.h"
#include "weft/cli/run/outputs.h"

namespace weft::cli {

/// What a command may replace in its export's folder.
struct ExportRights {
  bool overwrite = false;  ///< Any export of weft's, and the user's files beside it.
  /// An export of the run with this id, unless that is empty, of this step or an earlier one.
  ExportMark own;
  std::optional<TensorStore> weights;  ///< An export of these very weights, since nothing is lost with it.
};

/// Claims the folder and its room on the disk, for an export of `contents`. Throws if it holds anything that the
/// export would replace and the `rights` don't cover.
void claim_export(Outputs& outputs, const NamedPath& folder, const ExportContents& contents,
                  const ExportRights& rights);

struct ExportCommandOptions {
  std::string checkpoint;
  std::string folder;
  std::optional<DType> dtype;
  bool overwrite = false;
  bool merge = false;
  std::string model;  ///< Where the checkpoint's base model is, if it has moved.
};

/// `weft export`.
void export_checkpoint(const ExportCommandOptions& options);

}  // namespace weft::cli
