#pragma once

#include "weft/runtime/dtype.h"

namespace weft::detail::cuda::sm90 {

constexpr int kWarpgroup = 128;  ///< Threads that multiply together.
constexpr int kBox = 64;         ///< A row of a box is 128 bytes, the widest that the copy engine swizzles.

/// A square of a bf16 matrix in shared memory. Only the copy engine and the tensor cores know the order inside it.
struct Box {
  BFloat16 elements[kBox * kBox];
};
constexpr int kBoxAlignment = 1024;  ///< The swizzle is a function of the address, with this period.

/// A warpgroup multiplies one box by this many.
constexpr int kBoxesAcross = 4;

/// A thread's share of that [64, 256] product, and where element i of it lies.
constexpr int kSums = kBox * kBox * kBoxesAcross / kWarpgroup;
using Sums = float[kSums];

WEFT_HOST_DEVICE constexpr int row_of_sum(int thread, int i) {
  return thread / 32 * 16 + i / 2 % 2 * 8 + thread % 32 / 4;
}
WEFT_HOST_DEVICE constexpr int col_of_sum(int thread, int i) { return i / 4 * 8 + thread % 4 * 2 + i % 2; }

}  // namespace weft::detail::cuda::sm90
