#pragma once

#include <optional>

#include "weft/cli/options/toml_options.h"
#include "weft/train/checkpoint/checkpoint.h"

// What a run's folder says about the run, as far as that is needed before any rank starts.

namespace weft::cli {

/// Keys that start so describe the file, and are not options.
inline constexpr std::string_view kRunFilePrefix = "weft.";

/// The weft-run.toml of a run's folder. docs/checkpoints.md describes the format.
struct RunFile {
  static constexpr int kVersion = 1;
  static constexpr const char* kName = "weft-run.toml";

  std::string id;  ///< What the run's exports and event files are marked with. Empty in a copy of a run's folder.
  OptionValues options;

  static std::string path_in(const std::string& folder) { return folder + "/" + kName; }
  /// Nothing if the folder has none. If the folder has moved, so have the paths that lay inside it.
  static std::optional<RunFile> read(const std::string& folder);
  void write(const std::string& folder) const;
};

/// The options, as TOML, that a checkpoint passes on to a run that starts from it. They name none of its outputs.
std::string inheritable_options(OptionValues options);
/// Reads those back. From a checkpoint of weft 0.1, which has none, it takes the settings that were recorded.
OptionValues options_of(const Checkpoint& checkpoint);

/// The newest checkpoint in `folder` whose model can be opened. Its weights are not verified.
std::optional<Checkpoint> peek_at_newest(const std::string& folder);
/// The same for a path that must be a checkpoint, or hold one.
Checkpoint peek_at(const std::string& path);

/// Whether a run's folder has this name for a checkpoint, in any state.
bool names_checkpoint(const std::string& name);
/// Throws if the `path` that `option` would write to is a checkpoint, or lies in one.
void check_not_in_checkpoint(std::string_view option, const std::string& path);

}  // namespace weft::cli
