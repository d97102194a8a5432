#include "weft/cli/profile.h"

#include <algorithm>

#include "weft/cli/run/outputs.h"
#include "weft/runtime/error.h"
#include "weft/train/io/file.h"

namespace weft::cli {

using namespace detail;

namespace {

/// The first step records the programs, and on a GPU the second captures them.
constexpr int64_t kUntracedSteps = 2;

}  // namespace

Profile::Profile(const TrainOptions& options, const DeviceMesh& mesh, Range steps, Console& console)
    : mesh_(mesh), options_(options), console_(console) {
  if (options.trace.empty() && !options.profile) return;
  traced_.begin = std::min(steps.begin + kUntracedSteps, steps.end - 1);
  traced_.end = std::min(traced_.begin + options.trace_steps, steps.end);
}

void Profile::before(int64_t step) {
  if (step == traced_.begin) trace_.emplace(mesh_);
}

void Profile::after(int64_t step, bool run_ends) {
  if (!trace_ || (step + 1 < traced_.end && !run_ends)) return;
  const Timeline timeline = trace_->finish();
  trace_.reset();
  if (mesh_.rank() != 0) return;
  summary_ = time_table(timeline, std::max<int64_t>(1, step + 1 - traced_.begin));
  summary_.pop_back();
  if (options_.trace.empty()) return;
  try {
    const std::string path = resolved_path(options_.trace);
    if (is_file(path) && MappedFile(path).size() > 0 && !options_.overwrite) console_.say(keep_a_copy(options_.trace));
    write_file(path, timeline.json);
    summary_ += fmt::format("\nThe timeline of steps {} to {} is in {}; open it at ui.perfetto.dev.", traced_.begin,
                            step, options_.trace);
  } catch (const Error& error) {
    console_.warn(error.what());
  }
}

}  // namespace weft::cli
