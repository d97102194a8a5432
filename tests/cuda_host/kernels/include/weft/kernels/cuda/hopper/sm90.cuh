#pragma once

// Found ahead of kernels/cuda/hopper/sm90.cuh when .cu files are compiled as C++, and stands in for it.

#include "tests/cuda_host/kernels/faults.h"
#include "tests/cuda_host/kernels/hopper.h"
#include "weft/kernels/cuda/ptx.cuh"

namespace weft::detail::cuda::sm90 {

using cuda_host::Barrier;
using cuda_host::make_tensor_map;
using cuda_host::milliseconds;
using cuda_host::start_load;
using cuda_host::TensorMap;

inline int warpgroup_index() { return static_cast<int>(threadIdx.x) / kWarpgroup; }
inline bool elect_one_sync() { return cuda_host::lane_id() == 0; }
inline void fence_barrier_init() {}

template <class Kernel>
int registers_of(Kernel /*kernel*/) {
  return cuda_host::has_fault("hopper_registers") ? 160 : 168;
}

template <int Registers>
void warpgroup_reg_alloc() {}
template <int Registers>
void warpgroup_reg_dealloc() {}

template <bool TransposedA, bool TransposedB>
void start_product(Sums& sums, const Box& a, const Box (&b)[kBoxesAcross]) {
  cuda_host::start_product(sums, {&a, TransposedA}, {b, TransposedB});
}

template <int Pending>
void wait_for_products(Sums& /*sums*/) {
  cuda_host::finish_products(Pending);
}

}  // namespace weft::detail::cuda::sm90

namespace weft::cuda_host {

/// A kernel that takes a tensor map is for Hopper alone, so it may have all of Hopper's shared memory.
template <class... Parameters>
cudaError_t cudaFuncSetAttribute(void (*kernel)(TensorMap, Parameters...), cudaFuncAttribute /*attribute*/, int value) {
  return allow_shared_bytes(reinterpret_cast<const void*>(kernel), value, kMostSharedBytesOnHopper);
}

}  // namespace weft::cuda_host
