#pragma once

#include <optional>
#include <vector>

#include "weft/runtime/executable.h"

namespace weft::detail {

/// The order in which a program takes memory from its arena and gives it back.
///
/// In a full 1F1B pipeline, each further micro-batch inserts the same stretch of requests. The arena may still grow for
/// a while, since best fit doesn't put each micro-batch's tensors where the last one's were. Playing the requests alone
/// finds its final size, with no need to record the instructions.
class ArenaTrace {
 public:
  ArenaTrace() = default;
  explicit ArenaTrace(const Executable& executable);

  /// This trace is of one micro-batch more than `shorter`. Returns the arena's size with `more` on top of those, or
  /// nothing if the two traces differ by anything but the repetition of one stretch.
  std::optional<size_t> extended_bytes(const ArenaTrace& shorter, int64_t more) const;

  struct Request {
    size_t bytes = 0;
    /// Which of the live allocations is given back, counting from the oldest. Nothing for a new allocation.
    std::optional<size_t> age_order;

    bool operator==(const Request&) const = default;
  };

 private:
  std::vector<Request> requests_;
};

}  // namespace weft::detail
