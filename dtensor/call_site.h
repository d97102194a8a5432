#pragma once

#include <source_location>

#include "weft/dtensor/dtensor.h"

namespace weft {

namespace detail {

/// Part of an argument. Until the end of the caller's expression, errors and instructions name the caller's line,
/// unless that is in one of weft's own ops or layers. A copy does nothing.
class CallSite {
 public:
  CallSite() = default;
  CallSite(const DTensor& argument, std::source_location source);
  CallSite(const CallSite& /*other*/) noexcept {}
  // NOLINTNEXTLINE(bugprone-unhandled-self-assignment): it copies nothing.
  CallSite& operator=(const CallSite& /*other*/) noexcept { return *this; }
  ~CallSite();

 private:
  Recorder* recorder_ = nullptr;
  std::source_location outer_;
  int exceptions_ = 0;
};

}  // namespace detail

/// The first argument of an op or a module: any DTensor, along with the line that passed it.
struct OpArgument : DTensor {
  OpArgument(const DTensor& tensor, std::source_location source = std::source_location::current())
      : DTensor(tensor), source(source), site(tensor, source) {}

  std::source_location source;
  detail::CallSite site;
};

}  // namespace weft
