#pragma once

#include "weft/kernels/cuda/hopper/shapes.h"
#include "weft/runtime/view.h"

// Hopper's barriers, copy engine and tensor cores, as the PTX manual defines them, but for the swizzle. Asynchronous
// work happens as late as it may: a load spoils its box at once and delivers when a warp needs its barrier, and a
// product reads its boxes when it is waited for.

namespace weft::cuda_host {

constexpr int kMostSharedBytesOnHopper = 227 << 10;

struct TensorMap {
  View matrix;
  bool stalls;  ///< A planted fault: its loads deliver, but whoever waits for them is never told.
};

/// Holds `view` to the rules of cuTensorMapEncodeTiled.
TensorMap make_tensor_map(const View& view);

/// An mbarrier, which lives in shared memory.
class Barrier {
 public:
  void init(int arrivals);
  void arrive();
  void arrive_and_expect_tx(int bytes);
  /// For the whole warp.
  void wait(unsigned parity);
  bool try_wait(unsigned parity);

 private:
  void deliver_loads();
  void end_phase_if_complete();

  int arrivals_, missing_arrivals_, missing_bytes_;
  unsigned phase_;
};

/// Time passes only while a warp waits in vain.
unsigned milliseconds();

void start_load(detail::cuda::sm90::Box& box, const TensorMap& map, int row, int col, Barrier& arrived);

struct Boxes {
  const detail::cuda::sm90::Box* first;
  bool transposed;
};

/// Both are for the whole warp.
void start_product(float* sums, Boxes a, Boxes b);
void finish_products(size_t products_left);

}  // namespace weft::cuda_host
