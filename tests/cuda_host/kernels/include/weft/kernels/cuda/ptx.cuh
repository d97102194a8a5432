#pragma once

// Found ahead of kernels/cuda/ptx.cuh when .cu files are compiled as C++. It stands in for that file, and for what nvcc
// itself gives to a kernel.

#include <bit>
#include <cmath>

#include "tests/cuda_host/kernels/threads.h"
#include "tests/cuda_host/kernels/warp.h"
#include "weft/runtime/dtype.h"

#undef __launch_bounds__
#define __launch_bounds__(...)

template <class... Parameters>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Parameters...), cudaFuncAttribute attribute, int value) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaErrorNotSupported;
  return weft::cuda_host::allow_shared_bytes(reinterpret_cast<const void*>(kernel), value);
}

template <class... Parameters>
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, void (* /*kernel*/)(Parameters...),
                                                          int /*threads*/, size_t /*shared_bytes*/) {
  *blocks = 2;
  return cudaSuccess;
}

template <class... Parameters>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Parameters&... arguments) {
  static_assert((sizeof(Parameters) + ... + 0) <= 4096, "a kernel's parameters take at most 4 KiB");
  return weft::cuda_host::launch_kernel(*config, reinterpret_cast<const void*>(kernel), [=] { kernel(arguments...); });
}

inline void __syncthreads(int line = __builtin_LINE()) { weft::cuda_host::meet_block(line); }
inline void __syncwarp() { weft::cuda_host::sync_warp(); }

// The whole warp takes part in these, whatever the mask.
inline float __shfl_sync(unsigned /*mask*/, float value, int source, int width) {
  return weft::cuda_host::shuffle(value, weft::cuda_host::lane_id() / width * width + source % width);
}
inline float __shfl_xor_sync(unsigned /*mask*/, float value, int bits) {
  return weft::cuda_host::shuffle(value, weft::cuda_host::lane_id() ^ bits);
}
inline unsigned __ballot_sync(unsigned /*mask*/, bool vote) { return weft::cuda_host::ballot(vote); }

#if CUDART_VERSION >= 13000
/// The double of the runtime makes each handle the address of its value.
inline void cudaGraphSetConditional(cudaGraphConditionalHandle handle, unsigned value) {
  *std::bit_cast<unsigned*>(handle) = value;
}
#endif

inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __ffs(unsigned bits) { return bits == 0 ? 0 : std::countr_zero(bits) + 1; }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }

namespace weft::detail::cuda::ptx {

using cuda_host::commit_copies;
using cuda_host::multiply_add;
using cuda_host::multiply_add_fp8;

inline void* shared_memory() { return cuda_host::block_memory(); }

inline uint32_t pack_bfloat16(float low, float high) {
  return to_bfloat16(low).bits | uint32_t{to_bfloat16(high).bits} << 16;
}

inline void copy_async(void* shared, const void* global, int bytes) { cuda_host::start_copy(shared, global, bytes); }

template <int Pending>
void wait_for_copies() {
  cuda_host::finish_copies(Pending);
}

template <bool Transposed>
void load_matrices(uint32_t (&words)[4], const void* row) {
  cuda_host::load_matrices(words, row, Transposed);
}

}  // namespace weft::detail::cuda::ptx
