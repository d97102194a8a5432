#pragma once

#include "weft/cli/tuning.h"
#include "weft/models/export.h"

namespace weft::cli {

/// Which run an export came from, and when. A model's config.json records this, and so does an adapter's file.
struct ExportMark {
  std::string run;
  int64_t step = 0;
};

/// Nothing if the folder holds no export with a mark.
std::optional<ExportMark> mark_in(const std::string& folder);

/// All that goes into an export but the trained weights. It is a PEFT folder or a whole model.
struct ExportContents {
  /// `model.weights` must be the base's, if the tuning has one and the export is a whole model.
  ExportContents(const ModelSource& model, const Tuning& tuning, bool merge, DType computed_in);

  /// Throws if what it describes can't be exported to `folder`, and otherwise makes that.
  void prepare(const std::string& folder) const;
  int64_t bytes() const;

  /// Every rank calls this, with its part of the model.
  void write(const Module& model, const DeviceMesh& mesh, const std::string& folder) const;
  void write(const TensorStore& checkpoint, const std::string& folder) const;

  ModelConfig config;
  StringMap files;
  Tuning tuning;
  bool is_adapter;
  DType dtype;
  ExportMark mark;

 private:
  template <class Weights>
  void write_weights(const Weights& weights, const std::string& folder) const;

  std::optional<TensorStore> base_;
};

}  // namespace weft::cli
