#pragma once

#include <optional>

#include "weft/kernels/cpu/workers.h"
#include "weft/kernels/kernels.h"

namespace weft::detail::cpu {

/// How many columns of a right factor fill half of the L2 cache.
int64_t block_width(int64_t steps);

/// One of a GEMM's nearly equal shares, for a kernel that makes its own tasks. It has a result, and no `live_rows`.
struct SharedGemm {
  GemmOperands<> args;
  GemmOptions options;
  int shares = 1;
  int share = 0;

  /// What one share needs. More shares never need more.
  int64_t scratch_bytes() const;
  /// Computes the share on the calling thread, and meanwhile fetches the first operands of the thread's `next` one.
  void run(Scratch scratch, const std::optional<SharedGemm>& next) const;
};

}  // namespace weft::detail::cpu
