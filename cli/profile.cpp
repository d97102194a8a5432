#include "weft/cli/profile.h"

#include <algorithm>
#include <filesystem>

#include "weft/runtime/error.h"
#include "weft/train/io/file.h"

namespace weft::cli {
namespace {

/// The first step records the programs, and on a GPU the second captures them.
constexpr int64_t kUntracedSteps = 2;

void prepare_trace_file(const std::string& path) {
  std::error_code absent;
  if (std::filesystem::exists(path, absent)) {
    check(is_file(path) && Timeline::kJsonStart.starts_with(MappedFile(path).head(Timeline::kJsonStart.size())),
          "--trace would overwrite {}, which holds something else; name another file.", path);
  }
  make_folder(std::filesystem::absolute(path).parent_path());
}

}  // namespace

Profile::Profile(const TrainOptions& options, const DeviceMesh& mesh, Range steps) : mesh_(mesh), path_(options.trace) {
  if (path_.empty() && !options.profile) return;
  traced_.begin = std::min(steps.begin + kUntracedSteps, steps.end - 1);
  traced_.end = std::min(traced_.begin + options.trace_steps, steps.end);
  if (mesh.rank() == 0 && !path_.empty()) prepare_trace_file(path_);
}

void Profile::before(int64_t step) {
  if (step == traced_.begin) trace_.emplace(mesh_);
}

void Profile::after(int64_t step, bool run_ends) {
  if (!trace_ || (step + 1 < traced_.end && !run_ends)) return;
  const Timeline timeline = trace_->finish();
  trace_.reset();
  if (mesh_.rank() != 0) return;
  summary_ = time_table(timeline, step + 1 - traced_.begin);
  summary_.pop_back();
  if (path_.empty()) return;
  write_file(path_, timeline.json);
  summary_ +=
      fmt::format("\nThe timeline of steps {} to {} is in {}; open it at ui.perfetto.dev.", traced_.begin, step, path_);
}

}  // namespace weft::cli
