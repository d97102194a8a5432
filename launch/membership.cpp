#include "weft/launch/membership.h"

#include <cstdio>
#include <cstdlib>

#include "weft/launch/process_group.h"

namespace weft::detail::process {
namespace {

/// `launch` is called by code that knows nothing of the program's `main`.
Membership* program_membership = nullptr;

}  // namespace

Membership::Membership() { program_membership = this; }
Membership::~Membership() { program_membership = nullptr; }

void Membership::join(Seconds timeout) {
  if (program_membership == nullptr || program_membership->group_.valid()) return;
  const std::optional<Assignment> assignment = read_assignment();
  if (!assignment) return;
  program_membership->group_ =
      std::async(std::launch::async, [=] { return std::make_shared<ProcessGroup>(*assignment, timeout); });
}

std::shared_ptr<ProcessGroup> Membership::take_group(const Assignment& assignment, Seconds timeout) {
  if (program_membership == nullptr) return std::make_shared<ProcessGroup>(assignment, timeout);
  join(timeout);
  program_membership->launched_ = true;
  return program_membership->group_.get();
}

void Membership::report(const std::string& message, int status, const std::function<void(const std::string&)>& print) {
  std::shared_ptr<ProcessGroup> group;
  try {
    join(kTimeToMeet);
    if (!group_.valid()) return print(message);
    if (group_.wait_for(kTimeToMeet) == std::future_status::timeout) {
      print(message);
      // A normal exit would wait for the thread that is still looking for the others.
      std::fflush(nullptr);
      std::_Exit(status);
    }
    group = group_.get();
    if (!launched_) {
      group->job()->record_error(message);
      group->leave();
    }
  } catch (const std::exception&) {
    // `leave` throws the job's error. Anything else means that the ranks could not meet.
    if (!group) return print(message);
  }
  group->print_once(message, print);
}

}  // namespace weft::detail::process
