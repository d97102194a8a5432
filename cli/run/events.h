#pragma once

#include "weft/cli/run/record.h"

// TensorBoard's event files: a sequence of checksummed records, each an `Event` in protobuf's encoding.

namespace weft::cli {

/// The path for a new event file of this run. It sorts after those that `folder` has, since that is the order in which
/// TensorBoard reads them.
std::string new_event_file(const std::string& folder, const std::string& run);
/// Whether `folder` has event files that another run or program wrote.
bool has_other_events(const std::string& folder, const std::string& run);

/// The bytes that start a file.
std::string event_file_header();
/// The event that makes TensorBoard forget what it has read of `step` and later ones, which are about to be redone.
std::string restart_event(int64_t step);
std::string scalars_event(const Record& record);

}  // namespace weft::cli
