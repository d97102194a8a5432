#pragma once

#include <functional>
#include <utility>

#include "weft/mesh/host_exchange.h"

namespace weft::cli {

using namespace detail;

/// What one rank may notice between two steps, and all must act on together: a signal, data that can't be read, or an
/// alarm of the caller's. While there is nothing to tell, it costs one all-reduce of one number.
class Interruptions {
 public:
  explicit Interruptions(const DeviceMesh& mesh) : mesh_(mesh), poll_(mesh, "asking whether to go on") {}

  /// Every rank calls this before it runs a batch, which `read` fetches. Returns whether all may go on. Once they may
  /// not, that stays so.
  bool allow(const std::function<void()>& read, bool alarm = false);

  bool has_stopped() const { return signalled_ || !failure_.empty(); }
  /// Why `read` failed on some rank; empty if it hasn't.
  const std::string& failure() const { return failure_; }
  /// Whether any rank has raised the alarm since this was last asked.
  bool take_alarm() { return std::exchange(alarm_, false); }

 private:
  DeviceMesh mesh_;
  Poll poll_;
  bool signalled_ = false;
  bool alarm_ = false;
  std::string failure_;
};

}  // namespace weft::cli
