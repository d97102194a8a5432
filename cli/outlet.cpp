#include "weft/cli/outlet.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <climits>

#include "weft/cli/stop_signals.h"
#include "weft/runtime/error.h"
#include "weft/train/io/file.h"

namespace weft::cli {

using namespace detail;

namespace {

constexpr size_t kMostHeldBack = 64 << 20;

/// Whether a write of up to PIPE_BUF bytes would return at once, if only with an error.
bool takes_more(int descriptor, int milliseconds) {
  pollfd stream{.fd = descriptor, .events = POLLOUT};
  return poll(&stream, 1, milliseconds) > 0;
}

}  // namespace

bool Outlet::send(int descriptor) {
  const size_t before = bytes_;
  while (is_behind() && takes_more(descriptor, 0)) {
    std::string& line = lines_.front();
    const ssize_t count = ::write(descriptor, line.data(), std::min<size_t>(line.size(), PIPE_BUF));
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) break;
    if (count < 0) {
      lines_.clear();
      bytes_ = 0;
      fail_on_file("write", name_);
    }
    bytes_ -= count;
    if (line.erase(0, count).empty()) lines_.pop_front();
  }
  return bytes_ < before;
}

void Outlet::write(int descriptor, std::string line) {
  const bool fits = bytes_ < kMostHeldBack;
  if (fits) bytes_ += lines_.emplace_back(std::move(line)).size();
  send(descriptor);
  check(fits, "nothing is reading {}.", name_);
}

void Outlet::drain(int descriptor) {
  using namespace std::chrono_literals;
  const auto start = std::chrono::steady_clock::now();
  for (auto last_taken = start; is_behind();) {
    takes_more(descriptor, 50);
    const auto now = std::chrono::steady_clock::now();
    if (send(descriptor)) last_taken = now;
    const bool gives_up = descriptor < 0 || now - last_taken > 10s || (stop_requested() && now - start > 1s);
    check(!is_behind() || !gives_up, "nothing is reading {}.", name_);
  }
}

}  // namespace weft::cli
