#pragma once

#include <poll.h>
#include <sys/types.h>

#include <cstdio>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "weft/mesh/tcp/descriptor.h"

namespace weft::detail::process {

/// One rank's process, in a process group of its own, with each line of its output passed on under its rank.
/// The whole group is killed when the process ends or this object is destroyed. If the launcher dies, the kernel kills
/// the process.
class Child {
 public:
  /// `variables` are added to this process's environment. Throws if the command can't be run.
  Child(int rank, std::vector<std::string> command, const std::map<std::string, std::string>& variables);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child();

  void signal(int number) const;

  /// Adds the descriptors that become readable when there is output.
  void watch(std::vector<pollfd>& watched) const;
  /// Passes on output and notes whether the process has ended. Never waits for it.
  ///
  /// With `grace`, a process that SIGTERM or SIGHUP has ended still counts as running while its output is open. This is
  /// for a shell script, which dies at once while the program that it ran is still saving a checkpoint.
  void update(bool grace);

  bool running() const { return !status_; }
  bool failed() const { return status_.value_or(0) != 0; }
  /// Whether it is paused, as by SIGSTOP.
  bool stopped() const;
  /// Its exit status, if it ended by exiting.
  std::optional<int> exit_status() const;
  /// Says how it failed, and quotes its last line on standard error.
  std::string exit_message() const;

 private:
  struct Stream {
    std::FILE* destination;
    Descriptor pipe;
    std::string partial_line, last_line;
  };

  void forward(Stream& stream, bool to_the_end);
  void reap();

  const int rank_;
  Stream streams_[2] = {{stdout}, {stderr}};
  pid_t pid_ = 0;
  std::optional<int> status_;
};

}  // namespace weft::detail::process
