#include "weft/cli/run/logs.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <utility>

#include "weft/cli/run/events.h"
#include "weft/cli/run/metrics_file.h"
#include "weft/runtime/error.h"

namespace weft::cli {

using namespace detail;

namespace {

constexpr size_t kLongestBacklog = 64 << 20;

std::string log_in(const std::string& folder) { return folder + "/metrics.jsonl"; }

int64_t log_size(const std::string& path) { return !is_stream(path) && is_file(path) ? MappedFile(path).size() : 0; }

/// Appends all of `bytes` or, to an ordinary file, none of them.
void append_whole(const OpenFile& file, const std::string& path, std::string_view bytes) {
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t count = write(file.descriptor(), bytes.data() + done, bytes.size() - done);
    done += std::max<ssize_t>(count, 0);
    if (count >= 0 || errno == EINTR) continue;
    const int cause = errno;
    const off_t end = lseek(file.descriptor(), 0, SEEK_END);
    if (end < 0 || ftruncate(file.descriptor(), end - static_cast<off_t>(done)) != 0) errno = cause;
    fail_on_file("write", path);
  }
}

}  // namespace

Logs::Logs(const TrainOptions& options, const std::string& id, int64_t step, Outputs& outputs, Console& console)
    : options_(options), first_step_(step + 1), console_(console) {
  const std::string own = options.out.empty() ? "" : log_in(options.out);
  const auto claim_metrics = [&](const NamedPath& file) {
    outputs.claim(file, Claim::Kind::file);
    check_holds_own_kind(file, kMetricsLineStart);
    add_metrics(file.path, own);
  };
  const bool names_own = !own.empty() && !options.metrics.empty() && !is_stream(options.metrics) &&
                         resolved_path(options.metrics) == resolved_path(own);
  if (!own.empty() && (options.trains() || names_own)) claim_metrics({"--out", own});
  if (!options.metrics.empty() && !names_own) claim_metrics({"--metrics", options.metrics});
  if (own.empty() && !options.no_save) backlog_.emplace();
  earlier_seconds_ = metrics_through_step(own, step).wall_seconds;

  if (options.tensorboard.empty()) return;
  outputs.claim({"--tensorboard", options.tensorboard}, Claim::Kind::folder);
  check(options.overwrite || !has_other_events(options.tensorboard, id),
        "{} holds the events of another run, which TensorBoard would hide behind these. Give each run a folder of its "
        "own, or give --overwrite.",
        options.tensorboard);
  logs_.emplace_back(new_event_file(options.tensorboard, id), scalars_event,
                     [this] { return event_file_header() + (options_.trains() ? restart_event(first_step_) : ""); });
}

// A run that only scores adds its line to whatever is there. One that trains goes on from its checkpoint's line, and
// drops the later ones that it is about to redo. If the file may be another run's, it is kept under a spare name.
void Logs::add_metrics(const std::string& path, const std::string& own_log) {
  const int64_t size = log_size(path);
  int64_t kept = size;
  bool needs_sparing = false;
  if (options_.trains() && size > 0) {
    const bool resumes = first_step_ > 1, has_own_log = log_size(own_log) > 0;
    const bool is_ours = resumes && has_own_log && (path == own_log || share_a_line(path, own_log));
    // With no log of its own to compare, as in a new branch, a run takes the earlier lines for its history.
    kept = is_ours || (resumes && !has_own_log) ? metrics_through_step(path, first_step_ - 1).bytes : 0;
    needs_sparing = kept < size && !is_ours && !options_.overwrite;
  }
  logs_.emplace_back(path, metrics_line, [this, path, size, kept, needs_sparing]() -> std::string {
    if (kept == size) return size > 0 && MappedFile(path).number_at<char>(size - 1) != '\n' ? "\n" : "";
    if (needs_sparing) console_.say(keep_a_copy(path));
    std::filesystem::resize_file(path, kept);
    return "";
  });
}

void Logs::add_folder(const std::string& folder) {
  append(logs_.emplace_back(log_in(folder), metrics_line, [] { return ""; }), backlog_.value_or(""));
  backlog_.reset();
}

void Logs::write(const Record& record) {
  for (Log& log : logs_) append(log, log.encode(record));
  if (backlog_ && backlog_->size() < kLongestBacklog) *backlog_ += metrics_line(record);
}

void Logs::append(Log& log, const std::string& bytes) try {
  if (!log.file) log.file.emplace(log.path, O_WRONLY | O_CREAT | O_APPEND);
  append_whole(*log.file, log.path, log.prepare ? log.prepare() + bytes : bytes);
  log.prepare = nullptr;
} catch (const std::exception& error) {
  has_failed_ = true;
  if (std::exchange(log.has_warned, true)) return;
  console_.warn(fmt::format("{} The run goes on, and that log will lack steps.", error.what()));
}

}  // namespace weft::cli
