#pragma once

#include "weft/cli/setup.h"
#include "weft/train/checkpoint/checkpoint.h"

// What `weft train` records in its checkpoints, and what reads that back.

namespace weft::cli {

/// Everything but the position in the data, which `with_position` adds.
StringMap run_attributes(const RunSetup& setup);
StringMap with_position(StringMap attributes, int64_t position);
int64_t saved_position(const Checkpoint& checkpoint);

/// Throws unless `checkpoint` is of this model, data and order of samples, and not past the last step. Returns a
/// note for each other change.
std::vector<std::string> check_resumable(const Checkpoint& checkpoint, const RunSetup& setup,
                                         const StringMap& attributes);

void report_damage(const std::string& folder, const std::string& reason);

/// `weft export`.
void export_checkpoint(const std::string& path, const std::string& folder, std::optional<DType> dtype);

}  // namespace weft::cli
