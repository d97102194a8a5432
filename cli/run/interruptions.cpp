#include "weft/cli/run/interruptions.h"

#include "weft/cli/stop_signals.h"
#include "weft/runtime/error.h"

namespace weft::cli {

using namespace detail;

bool Interruptions::allow(const std::function<void()>& read, bool alarm) {
  if (has_stopped()) return false;
  std::string failure;
  try {
    read();
  } catch (const Error& error) {
    failure = error.what();
  }
  const bool signalled = stop_requested();
  if (!poll_.any(signalled || alarm || !failure.empty())) return true;

  signalled_ = poll_.any(signalled);
  alarm_ = poll_.any(alarm) || alarm_;
  for (const std::string& message : all_gather_text(mesh_, failure, "telling why to stop")) {
    if (failure_.empty()) failure_ = message;
  }
  return !has_stopped();
}

}  // namespace weft::cli
