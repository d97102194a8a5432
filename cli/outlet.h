#pragma once

#include <deque>
#include <string>

namespace weft::cli {

/// Writes lines to a pipe or a terminal without waiting for its reader. What the reader hasn't taken yet is held back.
/// A descriptor of -1 stands for a named pipe that nobody has opened.
class Outlet {
 public:
  /// `name` is what errors call it.
  explicit Outlet(std::string name) : name_(std::move(name)) {}

  /// Throws if writing fails, or if the reader is so far behind that this line is dropped.
  void write(int descriptor, std::string line);
  /// Waits for the reader to take the rest, and throws if it takes nothing for ten seconds. Once a signal has asked
  /// the process to stop, it waits one second at most.
  void drain(int descriptor);

 private:
  bool is_behind() const { return !lines_.empty(); }
  /// Writes as much as is possible at once, and returns whether that was anything.
  bool send(int descriptor);

  std::string name_;
  std::deque<std::string> lines_;
  size_t bytes_ = 0;
};

}  // namespace weft::cli
