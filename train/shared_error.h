#pragma once

#include <functional>
#include <string>

#include "weft/mesh/device_mesh.h"
#include "weft/runtime/error.h"

namespace weft {

/// An error that every rank throws at the same point. The ranks are still in step, so they may all catch it and go on.
class SharedError : public Error {
 public:
  using Error::Error;
};

namespace detail {

/// Every rank calls this with `work` of its own, which must not communicate. If that throws on any rank, all throw a
/// SharedError with the first such rank's message. `label` says what the work is for.
void share_errors(const DeviceMesh& mesh, const std::string& label, const std::function<void()>& work);

}  // namespace detail

}  // namespace weft
