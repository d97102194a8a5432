#include "weft/cli/console.h"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <utility>

#include "weft/nn/experts.h"
#include "weft/runtime/error.h"

namespace weft::cli {
namespace {

size_t terminal_columns() {
  winsize size{};
  return ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

/// There is nowhere to report that the console can't be written to.
void write_quietly(Outlet& outlet, int descriptor, std::string text) try {
  outlet.write(descriptor, std::move(text));
} catch (const Error&) {
  return;
}

void drain_quietly(Outlet& outlet, int descriptor) try { outlet.drain(descriptor); } catch (const Error&) {
  return;
}

}  // namespace

bool output_is_terminal() {
  const char* kind = std::getenv("TERM");
  return tcgetpgrp(STDOUT_FILENO) != -1 && (kind == nullptr || std::string_view(kind) != "dumb");
}

Console::Console(bool speaks) : speaks_(speaks), on_terminal_(output_is_terminal()) {}

Console::~Console() {
  end_live_line();
  drain_quietly(out_, STDOUT_FILENO);
  drain_quietly(err_, STDERR_FILENO);
}

void Console::end_live_line() {
  if (std::exchange(line_is_live_, false)) write_quietly(out_, STDOUT_FILENO, "\n");
}

void Console::say(std::string_view line) {
  if (!speaks_) return;
  end_live_line();
  write_quietly(out_, STDOUT_FILENO, fmt::format("{}\n", line));
}

void Console::warn(std::string_view line) {
  if (!speaks_) return;
  end_live_line();
  write_quietly(err_, STDERR_FILENO, fmt::format("warning: {}\n", line));
}

void Console::show(const StepReport& report) {
  if (!speaks_) return;
  using namespace std::chrono_literals;
  // The first step also records the programs, so the second replaces it; then the mean forgets slowly.
  mean_seconds_ += (report.seconds - mean_seconds_) / static_cast<double>(std::clamp<int64_t>(steps_seen_++, 1, 20));
  const auto now = std::chrono::steady_clock::now();
  if (now < next_line_ && report.step != report.last_step) return;
  next_line_ = now + (on_terminal_ ? 100ms : 1s);

  const int64_t left = std::llround(mean_seconds_ * static_cast<double>(report.last_step - report.step));
  const bool gibibytes = report.peak_bytes >= size_t{1} << 30;
  fmt::memory_buffer buffer;
  fmt::format_to(fmt::appender(buffer), "step {}/{}  loss {}  {:.0f} tokens/s  {:.1f} {}/rank  {}:{:02}:{:02} left",
                 report.step, report.last_step,
                 report.result.count > 0 ? fmt::format("{:.4f}", report.result.loss) : "none",
                 static_cast<double>(report.tokens) / mean_seconds_,
                 static_cast<double>(report.peak_bytes) / (gibibytes ? 0x1p30 : 0x1p20), gibibytes ? "GiB" : "MiB",
                 left / 3600, left / 60 % 60, left % 60);
  if (const Metrics& metrics = report.result.metrics; metrics.contains(MixtureOfExperts::kBalance)) {
    fmt::format_to(fmt::appender(buffer), "  balance {:.3f}  imbalance {:.2f}", metrics[MixtureOfExperts::kBalance],
                   metrics[MixtureOfExperts::kImbalance]);
  }
  const std::string_view line(buffer.data(), buffer.size());
  if (!on_terminal_) return say(line);
  // A line that wrapped couldn't be redrawn.
  write_quietly(out_, STDOUT_FILENO, fmt::format("\r{}\x1b[K", line.substr(0, terminal_columns() - 1)));
  line_is_live_ = true;
}

}  // namespace weft::cli
