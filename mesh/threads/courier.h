#pragma once

#include <functional>
#include <memory>
#include <span>

#include "weft/runtime/dtype.h"

namespace weft {

/// How ranks in one process reach each other's memory. A rank has a courier for each collective that it has in
/// flight, and whichever rank does the work uses its own. The steps come in the order below; a device whose work is
/// done when it is queued needs only the two that move data.
class Courier {
 public:
  virtual ~Courier() = default;

  /// The most elements that a rank takes on at a time, leaving the rest to others that wait.
  virtual int64_t piece_size() const = 0;

  /// At the start: the buffers are ready once the work queued so far is done.
  virtual void offer() {}
  /// Orders the moves behind `party`'s offer.
  virtual void collect(Courier& /*party*/) {}
  virtual void copy(const void* input, void* output, size_t bytes) = 0;
  /// As `sum_in_order`.
  virtual void sum(std::span<const void* const> inputs, void* output, int64_t count, DType dtype) = 0;
  /// Marks the end of the moves for `party`.
  virtual void deliver(Courier& /*party*/) {}
  /// At the wait: orders later work behind the delivery.
  virtual void accept() {}

  /// After an error: waits for the moves that any rank has queued.
  virtual void drain() noexcept {}
};

using CourierFactory = std::function<std::unique_ptr<Courier>()>;

std::unique_ptr<Courier> make_host_courier();

}  // namespace weft
