#include "weft/cli/report.h"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <utility>

#include "weft/runtime/error.h"
#include "weft/train/io/file.h"

namespace weft::cli {
namespace {

constexpr std::string_view kLineStart = R"({"step": )";

/// The length of the whole lines at the start of the file that are of steps up to `last_step`.
int64_t bytes_through_step(const std::string& path, int64_t last_step) {
  check(kLineStart.starts_with(MappedFile(path).head(kLineStart.size())),
        "--metrics would overwrite {}, which holds something else; name another file.", path);
  std::ifstream file(path);
  int64_t bytes = 0;
  for (std::string line; last_step > 0 && std::getline(file, line) && !file.eof(); bytes += std::ssize(line) + 1) {
    int64_t step = INT64_MAX;
    if (line.starts_with(kLineStart)) std::from_chars(line.data() + kLineStart.size(), line.data() + line.size(), step);
    if (step > last_step) break;
  }
  return bytes;
}

/// JSON has no infinity or NaN.
void add_number(fmt::memory_buffer& line, std::string_view key, double value) {
  if (std::isfinite(value)) {
    fmt::format_to(fmt::appender(line), R"(, "{}": {})", key, value);
  } else {
    fmt::format_to(fmt::appender(line), R"(, "{}": null)", key);
  }
}

size_t terminal_columns() {
  winsize size{};
  return ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

MetricsFile::MetricsFile(std::string path, int64_t steps_done) : path_(std::move(path)) {
  const std::string folder = std::filesystem::path(path_).parent_path();
  if (!folder.empty() && !is_folder(folder)) make_folder(folder);
  const bool is_stream = folder == "/dev" || folder == "/dev/fd";
  if (!is_stream && is_file(path_) && truncate(path_.c_str(), bytes_through_step(path_, steps_done)) != 0) {
    fail_on_file("write", path_);
  }
  file_.reset(std::fopen(path_.c_str(), "ae"));
  if (!file_) fail_on_file("write", path_);
}

void MetricsFile::write(int64_t step, const StepReport* training, const std::optional<Validation>& validation) {
  fmt::memory_buffer line;
  fmt::format_to(fmt::appender(line), "{}{}", kLineStart, step);
  if (training != nullptr) {
    add_number(line, "loss", training->result.loss);
    add_number(line, "grad_norm", training->result.grad_norm);
    add_number(line, "lr", training->lr);
    add_number(line, "step_seconds", training->seconds);
    add_number(line, "tokens_per_second", training->tokens_per_second());
    add_number(line, "peak_bytes", static_cast<double>(training->peak_bytes));
    if (!training->result.updated) line.append(std::string_view(R"(, "skipped": true)"));
  }
  if (validation) {
    add_number(line, "validation_loss", validation->loss);
    add_number(line, "validation_perplexity", std::exp(validation->loss));
    add_number(line, "validation_tokens", static_cast<double>(validation->tokens));
  }
  line.append(std::string_view("}\n"));
  if (std::fwrite(line.data(), line.size(), 1, file_.get()) != 1 || std::fflush(file_.get()) != 0) {
    fail_on_file("write", path_);
  }
}

Console::Console(int64_t last_step) : last_step_(last_step), on_terminal_(isatty(STDOUT_FILENO) != 0) {}

void Console::end_live_line() {
  if (std::exchange(line_is_live_, false)) std::fputc('\n', stdout);
}

void Console::say(std::string_view line) {
  end_live_line();
  std::fputs(fmt::format("{}\n", line).c_str(), stdout);  // fmt::print would throw once the terminal has hung up.
  std::fflush(stdout);
}

void Console::show(const StepReport& report) {
  using namespace std::chrono_literals;
  // The first step also records the programs, so the second replaces it; then the mean forgets slowly.
  mean_seconds_ += (report.seconds - mean_seconds_) / static_cast<double>(std::clamp<int64_t>(steps_seen_++, 1, 20));
  const auto now = std::chrono::steady_clock::now();
  if (now < next_line_ && report.step != last_step_) return;
  next_line_ = now + (on_terminal_ ? 100ms : 1s);

  const int64_t left = std::llround(mean_seconds_ * static_cast<double>(last_step_ - report.step));
  const bool gibibytes = report.peak_bytes >= size_t{1} << 30;
  fmt::memory_buffer buffer;
  fmt::format_to(fmt::appender(buffer), "step {}/{}  loss {:.4f}  {:.0f} tokens/s  {:.1f} {}/rank  {}:{:02}:{:02} left",
                 report.step, last_step_, report.result.loss, static_cast<double>(report.result.count) / mean_seconds_,
                 static_cast<double>(report.peak_bytes) / (gibibytes ? 0x1p30 : 0x1p20), gibibytes ? "GiB" : "MiB",
                 left / 3600, left / 60 % 60, left % 60);
  const std::string_view line(buffer.data(), buffer.size());
  if (!on_terminal_) return say(line);
  // A line that wrapped couldn't be redrawn.
  std::fputs(fmt::format("\r{}\x1b[K", line.substr(0, terminal_columns() - 1)).c_str(), stdout);
  std::fflush(stdout);
  line_is_live_ = true;
}

void Console::show(int64_t step, const Validation& validation) {
  say(fmt::format("step {}  validation loss {:.6f}  perplexity {:.3f}  over {} tokens", step, validation.loss,
                  std::exp(validation.loss), validation.tokens));
}

}  // namespace weft::cli
