#include "weft/cli/run/logs.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <utility>

#include "weft/cli/run/events.h"
#include "weft/cli/run/metrics_file.h"
#include "weft/cli/run/run_file.h"
#include "weft/runtime/error.h"

namespace weft::cli {

using namespace detail;

namespace {

constexpr size_t kLongestBacklog = 64 << 20;

std::string log_in(const std::string& folder) { return folder + "/metrics.jsonl"; }

int64_t log_size(const std::string& path) { return !is_stream(path) && is_file(path) ? MappedFile(path).size() : 0; }

/// The descriptor, or -1 for a named pipe that has no reader yet.
int open_stream(std::optional<OpenFile>& file, const std::string& path) try {
  if (!file) file.emplace(path, O_WRONLY | O_CREAT | O_APPEND | O_NONBLOCK);
  return file->descriptor();
} catch (const Error&) {
  if (!std::filesystem::is_fifo(path)) throw;
  return -1;
}

/// Another run's log is how that run resumes, so --overwrite doesn't cover it.
void check_is_no_runs_log(const std::string& path) {
  const std::string file = resolved_path(path), folder = std::filesystem::path(file).parent_path();
  check(file != log_in(folder) || !is_file(RunFile::path_in(folder)),
        "--metrics {} is the log of the run in {}; name another file, or give that folder as --out to resume it.", path,
        folder);
}

/// Appends all of `bytes` or none of them.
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
  if (!options.metrics.empty() && !names_own) {
    claim_metrics({"--metrics", options.metrics});
    if (options.trains() && !is_stream(options.metrics)) check_is_no_runs_log(options.metrics);
  }
  if (own.empty() && !options.no_save) backlog_.emplace();
  const MetricsPrefix earlier = log_size(own) > 0 ? metrics_through_step(own, step) : MetricsPrefix{};
  earlier_seconds_ = earlier.wall_seconds;

  if (options.tensorboard.empty()) return;
  outputs.claim({"--tensorboard", options.tensorboard}, Claim::Kind::folder);
  check(options.overwrite || !has_other_events(options.tensorboard, id),
        "{} holds the events of another run, which TensorBoard would hide behind these. Give each run a folder of its "
        "own, or give --overwrite.",
        options.tensorboard);
  logs_.emplace_back(
      new_event_file(options.tensorboard, id), scalars_event,
      [this] { return event_file_header() + (options_.trains() ? restart_event(first_step_) : ""); },
      earlier.last_line);
}

// A run that only scores adds its line to whatever is there. One that trains goes on from its checkpoint's line, and
// drops the later ones that it is about to redo. If the file may be another run's, it is kept under a spare name.
void Logs::add_metrics(const std::string& path, const std::string& own_log) {
  const int64_t size = log_size(path);
  int64_t kept = size;
  bool needs_sparing = false;
  std::string last_line;
  if (options_.trains() && size > 0) {
    const bool resumes = first_step_ > 1, has_own_log = log_size(own_log) > 0;
    const MetricsPrefix earlier = resumes ? metrics_through_step(path, first_step_ - 1) : MetricsPrefix{};
    // A copy of the run's folder has the same past, and may have written other steps here since.
    const int64_t ours = !resumes || !has_own_log ? 0 : path == own_log ? size : bytes_of_own_history(path, own_log);
    // With no log of its own to compare, as in a new branch, a run takes the earlier lines for its history.
    kept = has_own_log ? std::min(earlier.bytes, ours) : earlier.bytes;
    needs_sparing = kept < size && ours < size && !options_.overwrite;
    if (kept == earlier.bytes) last_line = earlier.last_line;
  }
  const auto prepare = [this, path, size, kept, needs_sparing]() -> std::string {
    if (kept == size) return size > 0 && MappedFile(path).number_at<char>(size - 1) != '\n' ? "\n" : "";
    if (needs_sparing) console_.say(keep_a_copy(path));
    std::filesystem::resize_file(path, kept);
    return "";
  };
  Log& log = logs_.emplace_back(path, metrics_line, prepare, last_line);
  if (is_stream(path)) log.outlet.emplace(path);
}

void Logs::add_folder(const std::string& folder) {
  append(logs_.emplace_back(log_in(folder), metrics_line, [] { return ""; }), backlog_.value_or(""));
  backlog_.reset();
}

void Logs::write(const Record& record) {
  for (Log& log : logs_) append(log, log.encode(record));
  if (backlog_ && backlog_->size() < kLongestBacklog) *backlog_ += metrics_line(record);
}

void Logs::write_missing(const Record& score) {
  for (Log& log : logs_) {
    if (!line_covers(log.last_line, score)) append(log, log.encode(score));
  }
}

void Logs::finish() {
  for (Log& log : logs_) {
    if (log.outlet && !log.prepare) attempt(log, [&] { log.outlet->drain(open_stream(log.file, log.path)); });
  }
}

void Logs::append(Log& log, const std::string& bytes) {
  attempt(log, [&] {
    if (log.outlet) {
      log.outlet->write(open_stream(log.file, log.path), bytes);
    } else {
      if (!log.file) log.file.emplace(log.path, O_WRONLY | O_CREAT | O_APPEND);
      append_whole(*log.file, log.path, log.prepare ? log.prepare() + bytes : bytes);
    }
    log.prepare = nullptr;
  });
}

void Logs::attempt(Log& log, const std::function<void()>& work) try { work(); } catch (const std::exception& error) {
  has_failed_ = true;
  if (std::exchange(log.has_warned, true)) return;
  console_.warn(fmt::format("{} That log will lack steps, and nothing else is affected.", error.what()));
}

}  // namespace weft::cli
