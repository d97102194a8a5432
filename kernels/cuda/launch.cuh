#pragma once

#include <algorithm>
#include <type_traits>

#include "weft/kernels/cuda/ptx.cuh"
#include "weft/kernels/cuda/queue.h"

namespace weft::detail::cuda {

constexpr int kWarp = 32;
constexpr unsigned kWholeWarp = 0xffffffffU;
constexpr int kBlockThreads = 256;

/// Grids are one-dimensional, because only that dimension goes past 65,535.
struct Grid {
  int64_t blocks = 0;
  dim3 threads = kBlockThreads;
  size_t shared_bytes = 0;
};

template <class... Parameters>
void launch(cudaStream_t stream, void (*kernel)(Parameters...), const Grid& grid,
            const std::type_identity_t<Parameters>&... arguments) {
  constexpr size_t kSharedBytesByDefault = 48 << 10;
  if (grid.blocks == 0) return;
  if (grid.shared_bytes > kSharedBytesByDefault) {
    // Ranks that share a GPU share this limit, so none may lower it to its own need.
    const int limit = std::max<int>(grid.shared_bytes, attribute_of_gpu(cudaDevAttrMaxSharedMemoryPerBlockOptin));
    check_launch(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit));
  }
  const cudaLaunchConfig_t config{grid_size(grid.blocks), grid.threads, grid.shared_bytes, stream};
  check_launch(cudaLaunchKernelEx(&config, kernel, arguments...));
}

/// How many of the grid's blocks the GPU can run at once.
template <class... Parameters>
int64_t resident_blocks(void (*kernel)(Parameters...), const Grid& grid) {
  int blocks = 0;
  check_launch(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, grid.threads.x * grid.threads.y,
                                                             grid.shared_bytes));
  return int64_t{blocks} * attribute_of_gpu(cudaDevAttrMultiProcessorCount);
}

/// Calls body(T{}), where T is the element type of a floating-point `dtype`.
template <class Body>
void with_float_type(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::f32: return body(float{});
    case DType::bf16: return body(BFloat16{});
    case DType::i32: return check_launch(cudaErrorInvalidValue);
  }
}

template <class T>
__device__ T& shared() {
  return *static_cast<T*>(ptx::shared_memory());
}

template <class Int>
WEFT_HOST_DEVICE constexpr Int least(Int a, Int b) {
  return a < b ? a : b;
}

template <class Int>
WEFT_HOST_DEVICE constexpr Int most(Int a, Int b) {
  return a < b ? b : a;
}

}  // namespace weft::detail::cuda
