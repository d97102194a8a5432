#pragma once

#include "weft/cli/run/outputs.h"
#include "weft/models/export.h"

namespace weft::cli {

/// Which run an export came from, and when. Its config.json records this.
struct ExportMark {
  std::string run;
  int64_t step = 0;
};

/// What a command may replace in its export's folder.
struct ExportRights {
  bool overwrite = false;              ///< Any export of weft's.
  std::string run;                     ///< An export of the run with this id, unless it is empty,
  std::optional<int64_t> step;         ///< and only that of this step, if one is given.
  std::optional<TensorStore> weights;  ///< An export of these very weights, since nothing is lost with it.
};

/// Claims the folder and its room on the disk. Throws if it holds a model that the `rights` don't cover.
void claim_export(Outputs& outputs, const NamedPath& folder, const LlamaConfig& config, DType dtype,
                  const ExportRights& rights);

/// The options for an export of `files`, with the mark in its config.json.
ExportOptions marked_export(DType dtype, StringMap files, const ExportMark& mark);

/// `weft export`.
void export_checkpoint(const std::string& path, const std::string& folder, std::optional<DType> dtype, bool overwrite);

}  // namespace weft::cli
