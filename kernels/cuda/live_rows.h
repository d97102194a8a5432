#pragma once

#include <algorithm>
#include <functional>

#include "weft/kernels/cuda/queue.h"
#include "weft/kernels/kernels.h"

namespace weft::detail::cuda {

/// A GEMM's operand `live_rows`, as a kernel's parameter.
struct LiveRows {
  LiveRows(const GemmOperands<>& args, GemmOptions options)
      : count(args.live_rows.row<int32_t>(0)),
        first(options.first_row),
        may_be_none(!options.transpose_a || (args.out.accumulate && !args.bias)) {}

  /// How many of the `rows` of `a` to take. If the result must be written even with none live, it is at least one.
  WEFT_HOST_DEVICE int64_t of(int64_t rows) const {
    const int64_t live = rows_that_matter(rows, count, first);
    return live == 0 && rows > 0 && !may_be_none ? 1 : live;
  }

  const int32_t* count;
  int64_t first;
  bool may_be_none;
};

/// A library's GEMM takes its sizes from the host. So a graph holds it at several sizes, as the cases of a switch node,
/// and the GPU picks the smallest that covers the live rows.
class RowSwitch {
 public:
  RowSwitch(const GemmOperands<>& args, GemmOptions options);

  /// None if there is nothing to choose, or if this CUDA is too old for switch nodes.
  int cases() const { return cases_; }
  /// The rows of `a` in case `index`.
  int64_t rows(int index) const { return std::min((index + 1) * grain_, rows_); }

  /// Adds the node to the graph that `queue` is being captured into. `body` queues one case on the Queue that it gets.
  void capture(Queue queue, const std::function<void(Queue, int64_t rows)>& body) const;

 private:
  LiveRows live_;
  int64_t rows_, grain_;
  int cases_;
};

}  // namespace weft::detail::cuda
