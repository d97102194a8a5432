#include <algorithm>

#include "weft/kernels/cuda/grids.cuh"
#include "weft/mesh/cuda/sum.h"

namespace weft::detail::cuda {
namespace {

struct Summands {
  const void* data[kMaxSummands];
  int count;
};

__global__ void sum_in_order_kernel(const __grid_constant__ Summands inputs, View output) {
  const auto [row, col] = pack_position(output.cols);
  if (row > 0) return;
  View input = output;
  Pack sum{};
  for (int i = 0; i < inputs.count; ++i) {
    input.data = const_cast<void*>(inputs.data[i]);
    sum = i == 0 ? load(input, 0, col) : sum + load(input, 0, col);
  }
  store(output, 0, col, sum);
}

}  // namespace

void sum_in_order(cudaStream_t stream, std::span<const void* const> inputs, void* output, int64_t count, DType dtype) {
  Summands summands{{}, static_cast<int>(inputs.size())};
  std::copy(inputs.begin(), inputs.end(), summands.data);
  launch(stream, sum_in_order_kernel, pack_grid(1, count), summands, View{output, 1, count, count, dtype});
}

}  // namespace weft::detail::cuda
