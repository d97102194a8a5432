#include "weft/cli/stop_signals.h"

#include <atomic>
#include <csignal>
#include <cstdint>
#include <ctime>
#include <initializer_list>

namespace weft::cli {
namespace {

/// In milliseconds; 0 until then. A signal handler can reach nothing but a global.
std::atomic<int64_t> first_signal_time{0};

void on_stop_signal(int signal) {
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC, &time);
  const int64_t now = time.tv_sec * 1000 + time.tv_nsec / 1'000'000;
  int64_t first = 0;
  // One Ctrl-C may arrive twice in quick succession: from the terminal, and passed on by a launcher.
  if (!first_signal_time.compare_exchange_strong(first, now) && signal == SIGINT && now - first >= 1000) {
    std::signal(SIGINT, SIG_DFL);
    std::raise(SIGINT);
  }
}

}  // namespace

void catch_stop_signals() {
  struct sigaction action{};
  action.sa_handler = on_stop_signal;
  action.sa_flags = SA_RESTART;
  for (const int signal : {SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU}) sigaction(signal, &action, nullptr);
  struct sigaction hangup{};
  sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler != SIG_IGN) sigaction(SIGHUP, &action, nullptr);
}

void survive_closed_pipes() { std::signal(SIGPIPE, SIG_IGN); }

bool stop_requested() { return first_signal_time != 0; }

}  // namespace weft::cli
