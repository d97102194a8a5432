#include "tests/cuda_host/kernels/hopper.h"

#include <cstring>
#include <deque>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "tests/cuda_host/kernels/faults.h"
#include "tests/cuda_host/kernels/threads.h"
#include "tests/cuda_host/kernels/warp.h"

namespace weft::cuda_host {
namespace {

namespace sm90 = detail::cuda::sm90;
using sm90::kBox;

struct BoxLoad {
  sm90::Box* box;
  View matrix;
  int row, col;

  void deliver() const {
    std::memset(box, 0, sizeof *box);
    const int64_t cols = std::min<int64_t>(matrix.cols - col, kBox);
    for (int64_t i = 0; cols > 0 && i < kBox && row + i < matrix.rows; ++i) {
      std::memcpy(&box->elements[i * kBox], matrix.row<BFloat16>(row + i) + col, cols * sizeof(BFloat16));
    }
  }
};

float element_of(Boxes boxes, int outer, int depth) {
  const int inside = boxes.transposed ? depth * kBox + outer % kBox : outer % kBox * kBox + depth;
  return to_float(boxes.first[outer / kBox].elements[inside]);
}

/// One warp's 16 rows of a warpgroup's product.
struct WarpProduct {
  static constexpr int kRows = 16, kCols = sm90::kBoxesAcross * kBox, kInstructionDepth = 16;
  LaneOperands sums;
  Boxes a, b;
  int first_thread;

  void finish() const {
    for (int start = 0; start < kBox; start += kInstructionDepth) {
      float product[kRows][kCols] = {};
      for (int depth = start; depth < start + kInstructionDepth; ++depth) {
        float right[kCols];
        for (int col = 0; col < kCols; ++col) right[col] = element_of(b, col, depth);
        for (int row = 0; row < kRows; ++row) {
          const float left = element_of(a, sm90::row_of_sum(first_thread, 0) + row, depth);
          for (int col = 0; col < kCols; ++col) product[row][col] += left * right[col];
        }
      }
      for (int lane = 0; lane < kLanes; ++lane) {
        auto* const mine = static_cast<float*>(sums[lane]);
        for (int i = 0; i < sm90::kSums; ++i) {
          mine[i] = add_truncating(mine[i], product[sm90::row_of_sum(lane, i)][sm90::col_of_sum(lane, i)]);
        }
      }
    }
  }
};

// Of the one block that is running.
std::map<const Barrier*, std::vector<BoxLoad>> loads_by_barrier;
std::map<unsigned, std::deque<WarpProduct>> products_by_warp;
std::set<const Barrier*> stalled_barriers;
unsigned now = 0;

}  // namespace

TensorMap make_tensor_map(const View& view) {
  kernel_rule(view.dtype == DType::bf16 && view.rows > 0 && view.cols > 0 && view.stride >= view.cols,
              "a tensor map describes a matrix with elements");
  kernel_rule(reinterpret_cast<uintptr_t>(view.data) % 16 == 0 && view.stride % 8 == 0,
              "the rows of a tensor map are aligned to 16 bytes");
  return {view, has_fault("hopper_stall")};
}

void Barrier::init(int arrivals) {
  kernel_rule(loads_by_barrier[this].empty(), "a block waits for its loads");
  arrivals_ = missing_arrivals_ = arrivals;
  missing_bytes_ = 0;
  phase_ = 0;
  stalled_barriers.erase(this);
}

void Barrier::arrive() { arrive_and_expect_tx(0); }

void Barrier::arrive_and_expect_tx(int bytes) {
  kernel_rule(missing_arrivals_ > 0, "a barrier is initialised, and a phase has only the arrivals that it expects");
  --missing_arrivals_;
  missing_bytes_ += bytes;
  end_phase_if_complete();
}

void Barrier::wait(unsigned parity) { kernel_rule(try_wait(parity), "a wait without a limit ends"); }

bool Barrier::try_wait(unsigned parity) {
  await_in_warp([&] {
    if (phase_ % 2 == parity) deliver_loads();
    return phase_ % 2 != parity;
  });
  if (!stalled_barriers.contains(this)) return true;
  now += 1'000'000;  // So long that all the lanes give up together.
  return false;
}

unsigned milliseconds() { return now; }

void Barrier::deliver_loads() {
  for (const BoxLoad& load : std::exchange(loads_by_barrier[this], {})) {
    load.deliver();
    missing_bytes_ -= sizeof *load.box;
    end_phase_if_complete();
  }
}

void Barrier::end_phase_if_complete() {
  if (missing_arrivals_ != 0 || missing_bytes_ != 0) return;
  missing_arrivals_ = arrivals_;
  ++phase_;
}

void start_load(sm90::Box& box, const TensorMap& map, int row, int col, Barrier& arrived) {
  kernel_rule(reinterpret_cast<uintptr_t>(&box) % sm90::kBoxAlignment == 0, "a swizzled box is aligned to its period");
  std::memset(&box, 0xff, sizeof box);
  if (map.stalls) stalled_barriers.insert(&arrived);
  loads_by_barrier[&arrived].push_back({&box, map.matrix, row, col});
}

void start_product(float* sums, Boxes a, Boxes b) {
  auto& products = products_by_warp[threadIdx.x / kLanes];
  sync_warp();
  if (lane_id() == 0) products.push_back({{}, a, b, static_cast<int>(threadIdx.x % sm90::kWarpgroup)});
  sync_warp();
  products.back().sums[lane_id()] = sums;
}

void finish_products(size_t products_left) {
  auto& products = products_by_warp[threadIdx.x / kLanes];
  sync_warp();
  for (; products.size() > products_left; products.pop_front()) products.front().finish();
}

}  // namespace weft::cuda_host
