// One warp-specialised GEMM, with its epilogue as a parameter. One warp has the copy engine fill a ring of stages, and
// two warpgroups multiply them, each for half the rows of a 128 x 256 tile. A block takes a few tiles in turn, so that
// the next one's operands arrive during the epilogue.

#include <algorithm>

#include "weft/kernels/cuda/bands.cuh"
#include "weft/kernels/cuda/hopper/epilogues.cuh"
#include "weft/kernels/cuda/hopper/hopper.h"
#include "weft/kernels/cuda/hopper/sm90.cuh"

namespace weft::cuda::hopper {
namespace {

using sm90::kBox;
using sm90::kBoxesAcross;
using sm90::kWarpgroup;

constexpr int kMultipliers = 2;                            // Warpgroups.
constexpr int kThreads = (1 + kMultipliers) * kWarpgroup;  // The first warpgroup loads.
constexpr int kLoaderRegisters = 24;                       // With the next, all of a multiprocessor's.
constexpr int kMultiplierRegisters = 240;
constexpr unsigned kStages = 4;
constexpr int kQuad = 4;  // Lanes that share a row of the sums.
// Not one block for each multiprocessor: where a collective holds some of them, the others then share out the work.
constexpr int kMostTilesPerBlock = 4;
constexpr int64_t kLargestExtent = 1 << 30;  // The copy engine's coordinates are ints.

struct Stage {
  sm90::Box a[kMultipliers];
  sm90::Box b[kBoxesAcross];
};

struct Ring {
  Stage stages[kStages];
  sm90::Barrier filled[kStages];
  sm90::Barrier drained[kStages];
};

/// The n-th use of the ring.
struct Turn {
  unsigned n = 0;

  __device__ unsigned stage() const { return n % kStages; }
  __device__ unsigned parity() const { return n / kStages % 2; }
};

/// `Parts` products of [rows, cols], side by side. A tile holds the same columns of each.
template <int Parts>
struct Tiling {
  static constexpr int kHeight = kMultipliers * kBox;
  static constexpr int kWidth = kBoxesAcross * kBox / Parts;
  int rows, cols, depth;

  WEFT_HOST_DEVICE unsigned down() const { return ceil_div(rows, kHeight); }
  WEFT_HOST_DEVICE unsigned across() const { return ceil_div(cols, kWidth); }

  /// Which column of all the products is `inside` a tile. Past the edge of a part, its sums are never used.
  __device__ int column(int left, int inside) const { return inside / kWidth * cols + left + inside % kWidth; }

  /// Calls body(top, left) for this block's tiles.
  template <class Body>
  __device__ void for_my_tiles(Body body) const {
#pragma unroll 1
    for (unsigned index = blockIdx.x; index < down() * across(); index += gridDim.x) {
      const TilePlace place = place_in_bands(index, down(), across());
      body(static_cast<int>(place.down * kHeight), static_cast<int>(place.across * kWidth));
    }
  }
};

template <bool Transposed>
__device__ void start_box(sm90::Box& box, const sm90::TensorMap& map, int outer, int depth, sm90::Barrier& filled) {
  sm90::start_load(box, map, Transposed ? depth : outer, Transposed ? outer : depth, filled);
}

template <bool TransposedA, bool TransposedB, int Parts>
__device__ void load_tiles(Ring& ring, const sm90::TensorMap& a, const sm90::TensorMap& b, Tiling<Parts> tiling) {
  Turn turn;
  tiling.for_my_tiles([&](int top, int left) {
#pragma unroll 1
    for (int depth = 0; depth < tiling.depth; depth += kBox, ++turn.n) {
      // For the stage's previous use, so the first time round it doesn't wait.
      ring.drained[turn.stage()].wait(turn.parity() ^ 1);
      if (sm90::elect_one_sync()) {
        Stage& stage = ring.stages[turn.stage()];
        sm90::Barrier& filled = ring.filled[turn.stage()];
        filled.arrive_and_expect_tx(sizeof(Stage));
#pragma unroll
        for (int i = 0; i < kMultipliers; ++i) start_box<TransposedA>(stage.a[i], a, top + i * kBox, depth, filled);
#pragma unroll
        for (int i = 0; i < kBoxesAcross; ++i) {
          start_box<TransposedB>(stage.b[i], b, tiling.column(left, i * kBox), depth, filled);
        }
      }
      __syncwarp();  // A lane that fell two phases behind would wait for ever.
    }
  });
}

/// Each product is started before the last is waited for, so the tensor cores never rest.
template <bool TransposedA, bool TransposedB>
__device__ void multiply_tile(Ring& ring, Turn& turn, int multiplier, int total_depth, sm90::Sums& sums) {
  const auto release_previous = [&] {
    if (threadIdx.x % kWarp == 0) ring.drained[Turn{turn.n - 1}.stage()].arrive();
    __syncwarp();
  };
#pragma unroll 1
  for (int depth = 0; depth < total_depth; depth += kBox, ++turn.n) {
    ring.filled[turn.stage()].wait(turn.parity());
    const Stage& stage = ring.stages[turn.stage()];
    sm90::start_product<TransposedA, TransposedB>(sums, stage.a[multiplier], stage.b);
    sm90::wait_for_products<1>(sums);
    if (depth > 0) release_previous();
  }
  sm90::wait_for_products<0>(sums);
  release_previous();
}

/// Of the 32 columns from `col` on, each lane of a quad holds two in every eight. They trade them for eight
/// neighbours each. `half` picks one of the thread's two rows.
__device__ Pack trade_for_pack(const sm90::Sums& sums, int half, int col) {
  Pack pack = make_pack([&](int i) { return sums[(col / kPack + i / 2) * 4 + half * 2 + i % 2]; });
#pragma unroll
  for (int bit = 1; bit < kQuad; bit *= 2) {
    const bool upper = (threadIdx.x & bit) != 0;
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if ((i & 2 * bit) != 0) continue;
      const float low = pack.value[i], high = pack.value[i + 2 * bit];
      const float received = __shfl_xor_sync(kWholeWarp, upper ? low : high, bit);
      pack.value[i] = upper ? received : low;
      pack.value[i + 2 * bit] = upper ? high : received;
    }
  }
  return pack;
}

template <class Epilogue, int Parts>
__device__ void finish_tile(const Epilogue& epilogue, const View& bias, Tiling<Parts> tiling, int top, int left,
                            const sm90::Sums& sums) {
  constexpr int kStep = kQuad * kPack, kWidth = Tiling<Parts>::kWidth, kSteps = kWidth / kStep;
  const int first_col = left + threadIdx.x % kQuad * kPack;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = top + sm90::row_of_sum(threadIdx.x % kWarpgroup, 2 * half);
    const int cols = row < tiling.rows ? tiling.cols : 0;
    decltype(epilogue.read(0, 0)) loaded[kSteps] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (const int col = first_col + step * kStep; col < cols) loaded[step] = epilogue.read(row, col);
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int col = first_col + step * kStep;
      Packs<Parts> products;
#pragma unroll
      for (int part = 0; part < Parts; ++part) {
        Pack& pack = products.pack[part];
        pack = trade_for_pack(sums, half, part * kWidth + step * kStep);
        if (bias && col < cols) pack = pack + widen(fetch_bf16(bias, 0, tiling.column(col, part * kWidth)));
      }
      if (col < cols) epilogue.write(row, col, products, loaded[step]);
    }
  }
}

/// Computes a bᵀ + bias, where `a` and `b` lie [outer, depth], or [depth, outer] if transposed.
template <bool TransposedA, bool TransposedB, class Epilogue>
__global__ void __launch_bounds__(kThreads, 1)
    hopper_gemm_kernel(const __grid_constant__ sm90::TensorMap a, const __grid_constant__ sm90::TensorMap b, View bias,
                       Tiling<Epilogue::kParts> tiling, Epilogue epilogue) {
  char* const memory = &shared<char>();
  Ring& ring = *reinterpret_cast<Ring*>(memory + -reinterpret_cast<uintptr_t>(memory) % sm90::kBoxAlignment);
  if (threadIdx.x == 0) {
    for (unsigned stage = 0; stage < kStages; ++stage) {
      ring.filled[stage].init(1);
      ring.drained[stage].init(kMultipliers * kWarpgroup / kWarp);
    }
    sm90::fence_barrier_init();
  }
  __syncthreads();

  const int warpgroup = sm90::warpgroup_index();
  if (warpgroup == 0) {
    sm90::warpgroup_reg_dealloc<kLoaderRegisters>();
    if (threadIdx.x < kWarp) load_tiles<TransposedA, TransposedB>(ring, a, b, tiling);
  } else {
    sm90::warpgroup_reg_alloc<kMultiplierRegisters>();
    const int multiplier = warpgroup - 1;
    Turn turn;
    tiling.for_my_tiles([&](int top, int left) {
      sm90::Sums sums = {};
      multiply_tile<TransposedA, TransposedB>(ring, turn, multiplier, tiling.depth, sums);
      finish_tile(epilogue, bias, tiling, top + multiplier * kBox, left, sums);
    });
  }
}

bool is_aligned_bf16(const View& view) { return view.dtype == DType::bf16 && is_aligned(view); }

bool suits_copy_engine(const View& view) {
  return is_aligned_bf16(view) && least(view.rows, view.cols) >= kBox && view.stride >= view.cols &&
         most(view.rows, view.stride) <= kLargestExtent;
}

/// `others` are the bf16 operands of the epilogue.
template <bool TransposedA, bool TransposedB, class Epilogue>
bool try_launch(const Queue& queue, View a, View b, View bias, const Epilogue& epilogue,
                std::initializer_list<View> others = {}) {
  const int64_t cols = (TransposedB ? b.cols : b.rows) / Epilogue::kParts;
  const bool fits = suits_copy_engine(a) && suits_copy_engine(b) && cols % kPack == 0 &&
                    (!bias || is_aligned_bf16(bias)) && std::all_of(others.begin(), others.end(), is_aligned_bf16);
  if (!fits || attribute_of_gpu(cudaDevAttrComputeCapabilityMajor) != 9) return false;

  const Tiling<Epilogue::kParts> tiling{static_cast<int>(TransposedA ? a.cols : a.rows), static_cast<int>(cols),
                                        static_cast<int>(TransposedA ? a.rows : a.cols)};
  const int64_t tiles = grid_size(int64_t{tiling.down()} * tiling.across());
  const int64_t wave = attribute_of_gpu(cudaDevAttrMultiProcessorCount);
  const int64_t blocks = least(tiles, round_up(ceil_div<int64_t>(tiles, kMostTilesPerBlock), wave));
  launch(queue, hopper_gemm_kernel<TransposedA, TransposedB, Epilogue>,
         {blocks, kThreads, sizeof(Ring) + sm90::kBoxAlignment}, sm90::make_tensor_map(a), sm90::make_tensor_map(b),
         bias, tiling, epilogue);
  return true;
}

}  // namespace

bool gemm(Queue queue, View a, View b, View bias, View out, GemmOptions options) {
  if (!is_aligned(out)) return false;
  // The kernel computes a bᵀ, so a plain b is the one that lies [depth, outer]. No linear layer transposes both.
  if (options.transpose_a) return !options.transpose_b && try_launch<true, true>(queue, a, b, bias, Store{out});
  return options.transpose_b ? try_launch<false, false>(queue, a, b, bias, Store{out})
                             : try_launch<false, true>(queue, a, b, bias, Store{out});
}

bool linear_add(Queue queue, View x, View weight, View bias, View residual, View out) {
  return try_launch<false, false>(queue, x, weight, bias, AddResidual{residual, out}, {residual, out});
}

bool linear_swiglu(Queue queue, View x, View weights, View biases, View gate_up, View out) {
  return try_launch<false, false>(queue, x, weights, biases, SwiGlu{gate_up, out}, {gate_up, out});
}

bool linear_swiglu_backward(Queue queue, View grad_out, View weight, View gate, View up, View grad_gate, View grad_up) {
  return try_launch<false, true>(queue, grad_out, weight, {}, SwiGluBackward{gate, up, grad_gate, grad_up},
                                 {gate, up, grad_gate, grad_up});
}

}  // namespace weft::cuda::hopper
