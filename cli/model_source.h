#pragma once

#include "weft/models/hugging_face.h"
#include "weft/train/checkpoint/checkpoint.h"

namespace weft::cli {

/// Whether --model means a preset by this name, and not a file or folder that happens to share it.
bool names_preset(const std::string& name);

/// The model that `weft train` saved in a checkpoint: its config, the files that go with it, and its weights alone.
ModelSource model_in(const Checkpoint& checkpoint);

/// The checkpoint that --model names, verified, if it names one or a run's folder.
std::optional<Checkpoint> checkpoint_named_by(const std::string& model);

/// Tells the user of a checkpoint that was passed over.
void report_damage(const std::string& folder, const std::string& reason);

}  // namespace weft::cli
