#pragma once

#include "weft/kernels/cpu/workers.h"
#include "weft/kernels/kernels.h"

namespace weft::detail::cpu {

/// A GEMM in nearly equal shares, for a kernel that makes its own tasks. It has a result, and no `live_rows`.
struct SharedGemm {
  GemmOperands<> args;
  GemmOptions options;
  int shares = 1;

  /// What one share needs. More shares never need more.
  int64_t scratch_bytes() const;
  /// Computes one share on the calling thread.
  void run(int share, Scratch scratch) const;
};

}  // namespace weft::detail::cpu
