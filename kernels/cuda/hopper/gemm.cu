// One warp-specialised GEMM, with its epilogue as a parameter. One warp has the copy engine fill a ring of stages, and
// two warpgroups multiply them, each for half the rows of a 128 x 256 tile. A block takes a few tiles in turn, so that
// the next one's operands arrive during the epilogue.

#include <algorithm>
#include <string>

#include "weft/kernels/cuda/bands.cuh"
#include "weft/kernels/cuda/hopper/epilogues.cuh"
#include "weft/kernels/cuda/hopper/hopper.h"
#include "weft/kernels/cuda/hopper/sm90.cuh"
#include "weft/kernels/cuda/live_rows.h"

namespace weft::detail::cuda::hopper {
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

/// Waits on barriers. In a self-check, which gives it a flag to set, it stops waiting once its block has run for some
/// seconds, so that a fault in the pipeline is a failed check rather than a hang.
class Waiter {
 public:
  __device__ explicit Waiter(int* stalled) : stalled_(stalled), start_(stalled ? sm90::milliseconds() : 0) {}

  __device__ void wait(sm90::Barrier& barrier, unsigned parity) const {
    constexpr unsigned kPatience = 10'000;  // Milliseconds.
    if (stalled_ == nullptr) return barrier.wait(parity);
    while (!barrier.try_wait(parity)) {
      if (sm90::milliseconds() - start_ < kPatience) continue;
      *stalled_ = 1;
      break;
    }
    __syncwarp();
  }

 private:
  int* stalled_;
  unsigned start_;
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
__device__ void load_tiles(Ring& ring, const sm90::TensorMap& a, const sm90::TensorMap& b, Tiling<Parts> tiling,
                           Waiter waiter) {
  Turn turn;
  tiling.for_my_tiles([&](int top, int left) {
#pragma unroll 1
    for (int depth = 0; depth < tiling.depth; depth += kBox, ++turn.n) {
      // For the stage's previous use, so the first time round it doesn't wait.
      waiter.wait(ring.drained[turn.stage()], turn.parity() ^ 1);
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
__device__ void multiply_tile(Ring& ring, Turn& turn, int multiplier, int total_depth, sm90::Sums& sums,
                              Waiter waiter) {
  const auto release_previous = [&] {
    if (threadIdx.x % kWarp == 0) ring.drained[Turn{turn.n - 1}.stage()].arrive();
    __syncwarp();
  };
#pragma unroll 1
  for (int depth = 0; depth < total_depth; depth += kBox, ++turn.n) {
    waiter.wait(ring.filled[turn.stage()], turn.parity());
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
                       Tiling<Epilogue::kParts> tiling, Epilogue epilogue, LiveRows live, int* stalled) {
  if constexpr (std::is_same_v<Epilogue, Store>) {
    int& rows_of_a = TransposedA ? tiling.depth : tiling.rows;
    rows_of_a = static_cast<int>(live.of(rows_of_a));
    if (rows_of_a == 0) return;
  }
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

  const Waiter waiter(stalled);
  const int warpgroup = sm90::warpgroup_index();
  if (warpgroup == 0) {
    sm90::warpgroup_reg_dealloc<kLoaderRegisters>();
    if (threadIdx.x < kWarp) load_tiles<TransposedA, TransposedB>(ring, a, b, tiling, waiter);
  } else {
    sm90::warpgroup_reg_alloc<kMultiplierRegisters>();
    const int multiplier = warpgroup - 1;
    Turn turn;
    tiling.for_my_tiles([&](int top, int left) {
      sm90::Sums sums = {};
      multiply_tile<TransposedA, TransposedB>(ring, turn, multiplier, tiling.depth, sums, waiter);
      finish_tile(epilogue, bias, tiling, top + multiplier * kBox, left, sums);
    });
  }
}

bool is_aligned_bf16(const View& view) { return view.dtype == DType::bf16 && is_aligned(view); }

bool suits_copy_engine(const View& view) {
  return is_aligned_bf16(view) && least(view.rows, view.cols) >= kBox && view.stride >= view.cols &&
         most(view.rows, view.stride) <= kLargestExtent;
}

template <bool TransposedA, bool TransposedB, class Epilogue, class Body>
auto with_instance(const FusedGemm& call, const Epilogue& epilogue, const Body& body) {
  const View &a = call.args.a, &b = call.args.b;
  const Tiling<Epilogue::kParts> tiling{static_cast<int>(TransposedA ? a.cols : a.rows),
                                        static_cast<int>((TransposedB ? b.cols : b.rows) / Epilogue::kParts),
                                        static_cast<int>(TransposedA ? a.rows : a.cols)};
  return body(hopper_gemm_kernel<TransposedA, TransposedB, Epilogue>, tiling, epilogue);
}

/// Returns body(kernel, tiling, epilogue) for the instance that runs `call`. The kernel computes a bᵀ, so a plain b is
/// the one that lies [depth, outer].
template <class Body>
auto with_kernel(const FusedGemm& call, const Body& body) {
  const auto& v = call.operands;
  switch (call.epilogue) {
    case FusedGemm::Epilogue::none: break;
    case FusedGemm::Epilogue::add:
      return with_instance<false, false>(call, AddResidual{.residual = v[1], .out = v[2]}, body);
    case FusedGemm::Epilogue::swiglu:
      return with_instance<false, false>(call, SwiGlu{.gate_up = call.args.out, .out = v[2]}, body);
    case FusedGemm::Epilogue::swiglu_backward:
      return with_instance<false, true>(
          call, SwiGluBackward{.gate = v[1], .up = v[2], .grad_gate = v[3], .grad_up = v[4]}, body);
  }
  const Store store{call.args.out};
  if (call.options.transpose_a) return with_instance<true, true>(call, store, body);
  return call.options.transpose_b ? with_instance<false, false>(call, store, body)
                                  : with_instance<false, true>(call, store, body);
}

int64_t tiles_of(const FusedGemm& call) {
  return with_kernel(
      call, [](auto /*kernel*/, auto tiling, auto /*epilogue*/) { return int64_t{tiling.down()} * tiling.across(); });
}

}  // namespace

bool suits(const FusedGemm& call) {
  const GemmOperands<>& args = call.args;
  const auto has_whole_packs = [](const View& view) { return is_aligned(view) && view.cols % kPack == 0; };
  const auto others = call.map_operands();
  // No linear layer transposes both.
  return !(call.options.transpose_a && call.options.transpose_b) && suits_copy_engine(args.a) &&
         suits_copy_engine(args.b) && (!args.bias || is_aligned_bf16(args.bias)) && has_whole_packs(args.out) &&
         std::all_of(others.begin(), others.end(),
                     [&](const View& view) { return view.dtype == DType::bf16 && has_whole_packs(view); }) &&
         attribute_of_gpu(cudaDevAttrComputeCapabilityMajor) == 9;
}

bool fills_gpu(const FusedGemm& call) { return tiles_of(call) >= attribute_of_gpu(cudaDevAttrMultiProcessorCount); }

std::string refusal(const FusedGemm& call) {
  // The warpgroups share out the registers that the block started with. With too few, one would wait for ever.
  constexpr int kRegisters = (kLoaderRegisters + kMultipliers * kMultiplierRegisters) / (1 + kMultipliers);
  const int registers =
      with_kernel(call, [](auto kernel, auto /*tiling*/, auto /*epilogue*/) { return sm90::registers_of(kernel); });
  if (registers == kRegisters) return {};
  return "the compiler gave each of its threads " + std::to_string(registers) + " registers, and it needs " +
         std::to_string(kRegisters);
}

void run(Queue queue, const FusedGemm& call, int* stalled) {
  const int64_t tiles = grid_size(tiles_of(call));
  const int64_t wave = attribute_of_gpu(cudaDevAttrMultiProcessorCount);
  const int64_t blocks = least(tiles, round_up(ceil_div<int64_t>(tiles, kMostTilesPerBlock), wave));
  with_kernel(call, [&](auto kernel, auto tiling, auto epilogue) {
    launch(queue, kernel, {blocks, kThreads, sizeof(Ring) + sm90::kBoxAlignment}, sm90::make_tensor_map(call.args.a),
           sm90::make_tensor_map(call.args.b), call.args.bias, tiling, epilogue, LiveRows(call.args, call.options),
           stalled);
  });
}

}  // namespace weft::detail::cuda::hopper
