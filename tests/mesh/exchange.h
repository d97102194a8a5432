#pragma once

#include <numeric>

#include "weft/mesh/collectives.h"
#include "weft/runtime/recorder.h"

namespace weft::testing {

using Kind = Collective::Kind;
using Floats = std::vector<float>;

/// Small whole numbers, whose sums over a few ranks are exact in bf16, and which vary with the rank and the index.
inline Floats pattern(int rank, int64_t count, int64_t first = 0) {
  Floats values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = static_cast<float>(((first + i) * (rank + 2) + 5 * rank + 1) % 61);
  return values;
}

inline Floats pattern_sum(const std::vector<int>& ranks, int64_t count, int64_t first = 0) {
  Floats sum(count);
  for (const int rank : ranks) {
    const Floats term = pattern(rank, count, first);
    for (int64_t i = 0; i < count; ++i) sum[i] += term[i];
  }
  return sum;
}

inline Tensor tensor_of(const DeviceMesh& mesh, const Floats& values, DType dtype = DType::f32) {
  return Tensor::from_values(mesh.device(), {std::ssize(values)}, values, dtype);
}

inline void emit_one(const DeviceMesh& mesh, Kind kind, const TensorTransfer& transfer, int peer = 0) {
  emit_collective(mesh, kind, {&transfer, 1}, peer);
}

inline void all_reduce(const DeviceMesh& mesh, const Tensor& tensor) {
  emit_one(mesh, Kind::all_reduce, {tensor, tensor, {tensor.size()}});
}

/// For driving a Communicator directly.
inline Collective in_place(Kind kind, const Tensor& tensor, int peer = 0) {
  return {kind, {{tensor.data(), tensor.data(), tensor.dtype(), {tensor.size()}}}, peer};
}

inline void emit_copy(const Tensor& from, const Tensor& to) {
  const auto copy = [&device = to.device()](std::span<const View> views) {
    device.copy(views[1].data, views[0].data, views[0].size() * size_of(views[0].dtype));
  };
  to.device().recorder().emit({"copy", copy}, std::vector<Operand>{from, write_to(to)});
}

}  // namespace weft::testing
