#pragma once

#include <functional>
#include <future>
#include <memory>
#include <string>

#include "weft/launch/environment.h"

namespace weft::detail::process {

class ProcessGroup;

/// Keeps a process in its job from before `launch` until after it, so that an error at any time ends all the ranks and
/// is printed once. A program makes at most one, in `main`, and then calls `launch` at most once. Without a launcher it
/// does nothing.
class Membership {
 public:
  Membership();
  Membership(const Membership&) = delete;
  Membership& operator=(const Membership&) = delete;
  ~Membership();

  /// Starts to meet the other ranks in the background, if the program has a Membership. Call it before any slow work.
  static void join(Seconds timeout);
  /// For `launch`: waits for the group that `join` began, or else makes one.
  static std::shared_ptr<ProcessGroup> take_group(const Assignment& assignment, Seconds timeout);

  /// Call it with the error that is about to end this process. It fails the job, and one rank prints. If the others
  /// don't arrive within seconds, it prints and ends the process with `status`.
  void report(const std::string& message, int status, const std::function<void(const std::string&)>& print);

 private:
  std::shared_future<std::shared_ptr<ProcessGroup>> group_;
  bool launched_ = false;
};

}  // namespace weft::detail::process
