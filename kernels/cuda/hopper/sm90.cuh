#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/tensor.hpp>
#include <cutlass/cuda_host_adapter.hpp>

#include "weft/kernels/cuda/hopper/shapes.h"
#include "weft/kernels/cuda/queue.h"

// All that the kernels ask of Hopper's copy engine (TMA) and tensor cores (wgmma), on CUTLASS's building blocks.

namespace weft::detail::cuda::sm90 {

using TensorMap = CUtensorMap;

/// A phase ends when it has had its arrivals, and the bytes that they announced. wait(parity) returns once the current
/// phase's number has the other parity. try_wait(parity) waits only briefly, and says whether it has.
using Barrier = cutlass::arch::ClusterTransactionBarrier;

using cute::elect_one_sync;
using cutlass::arch::fence_barrier_init;
using cutlass::arch::warpgroup_reg_alloc;
using cutlass::arch::warpgroup_reg_dealloc;

/// In a way that lets the compiler see that a whole warp agrees on it.
__device__ inline int warpgroup_index() { return cutlass::canonical_warp_group_idx(); }

/// Roughly, since some time in the past, on a clock that all multiprocessors share. It wraps around.
__device__ inline unsigned milliseconds() {
  uint64_t nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return static_cast<unsigned>(nanoseconds >> 20);
}

/// That each thread starts with.
template <class... Parameters>
int registers_of(void (*kernel)(Parameters...)) {
  cudaFuncAttributes attributes{};
  check_launch(cudaFuncGetAttributes(&attributes, kernel));
  return attributes.numRegs;
}

/// Describes a bf16 matrix, whose rows are aligned to 16 bytes, to the copy engine.
inline TensorMap make_tensor_map(const View& view) {
  const cuuint64_t extents[] = {static_cast<cuuint64_t>(view.cols), static_cast<cuuint64_t>(view.rows)};
  const cuuint64_t row_bytes = view.stride * sizeof(BFloat16);
  const cuuint32_t box[] = {kBox, kBox}, steps[] = {1, 1};
  TensorMap map;
  const CUresult status = CUTLASS_CUDA_DRIVER_WRAPPER_CALL(cuTensorMapEncodeTiled)(
      &map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2U, view.data, extents, &row_bytes, box, steps,
      CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  check_launch(status == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue);
  return map;
}

/// Starts to fill `box` from (row, col) on, with zeros beyond the matrix. All its bytes count towards `arrived`.
__device__ inline void start_load(Box& box, const TensorMap& map, int row, int col, Barrier& arrived) {
  cute::SM90_TMA_LOAD_2D::copy(&map, reinterpret_cast<uint64_t*>(&arrived),
                               static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL), &box, col, row);
}

/// Neighbouring boxes as one [outer, depth] operand. Each lies [outer, depth], or [depth, outer] if transposed.
template <bool Transposed, int Count>
struct Operand {
  static constexpr auto kMajor = Transposed ? cute::GMMA::Major::MN : cute::GMMA::Major::K;
  using Layout = decltype(cute::tile_to_shape(
      cute::GMMA::Layout_SW128_Atom<cute::bfloat16_t, kMajor>{},
      cute::Shape<cute::Int<Count * kBox>, cute::Int<kBox>>{},
      std::conditional_t<Transposed, cute::Step<cute::_2, cute::_1>, cute::Step<cute::_1, cute::_2>>{}));

  /// Whether, before the swizzle, the tensor cores look for each element where `start_load` puts it.
  static constexpr bool matches_boxes() {
    constexpr decltype(Layout{}.layout_b()) unswizzled;
    for (int outer = 0; outer < Count * kBox; outer += 7) {
      for (int depth = 0; depth < kBox; depth += 7) {
        const int inside = Transposed ? depth * kBox + outer % kBox : outer % kBox * kBox + depth;
        if (unswizzled(outer, depth) != outer / kBox * kBox * kBox + inside) return false;
      }
    }
    return true;
  }

  __device__ static auto of(const Box* boxes) {
    static_assert(matches_boxes());
    return cute::make_tensor(cute::make_smem_ptr(reinterpret_cast<const cute::bfloat16_t*>(boxes)), Layout{});
  }
};

constexpr bool sums_lie_where_cute_says() {
  constexpr cute::GMMA::CLayout_64xN<kBoxesAcross * kBox> layout;
  for (int bit = 1; bit < kWarpgroup * kSums; bit *= 2) {
    const int thread = bit % kWarpgroup, i = bit / kWarpgroup;
    if (layout(thread, i) != row_of_sum(thread, i) + kBox * col_of_sum(thread, i)) return false;
  }
  return true;
}
static_assert(sums_lie_where_cute_says());

/// Keeps the compiler from moving uses of `sums` past this point, as it can't see the tensor cores at work on them.
__device__ inline void pin(Sums& sums) {
#pragma unroll
  for (float& sum : sums) cute::warpgroup_fence_operand(sum);
}

/// The warpgroup starts sums += a bᵀ.
template <bool TransposedA, bool TransposedB>
__device__ void start_product(Sums& sums, const Box& a, const Box (&b)[kBoxesAcross]) {
  using A = Operand<TransposedA, 1>;
  using B = Operand<TransposedB, kBoxesAcross>;
  auto mma = cute::make_tiled_mma(cute::SM90_64x256x16_F32BF16BF16_SS<A::kMajor, B::kMajor>{});
  const auto whole = mma.get_slice(0);  // Every thread holds the same descriptors.
  auto result = cute::make_tensor(cute::make_rmem_ptr(&sums[0]),
                                  cute::partition_shape_C(mma, cute::Shape<cute::_64, cute::_256>{}));
  pin(sums);
  cute::warpgroup_arrive();
  cute::gemm(mma, whole.make_fragment_A(whole.partition_A(A::of(&a))),
             whole.make_fragment_B(whole.partition_B(B::of(b))), result);
  cute::warpgroup_commit_batch();
}

/// Waits for all but the `Pending` latest products of this warp. Until then their boxes and `sums` are in use.
template <int Pending>
__device__ void wait_for_products(Sums& sums) {
  cute::warpgroup_wait<Pending>();
  pin(sums);
}

}  // namespace weft::detail::cuda::sm90
