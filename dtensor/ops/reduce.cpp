#include "weft/dtensor/ops/reduce.h"

#include "weft/dtensor/op.h"
#include "weft/dtensor/ops/dimensions.h"
#include "weft/dtensor/ops/elementwise.h"
#include "weft/runtime/error.h"

namespace weft {

using namespace detail;

DTensor sum(const DTensor& x) {
  OpCall op("sum", {.factors = "... -> ", .linear = true}, {x});
  emit_sum(op.mesh(), op.input(0), write_to(op.output(0, x.dtype() == DType::i32 ? DType::i32 : DType::f32)));
  return op.finish([](OpBackward& back) { emit_copy(back.mesh(), back.grad(), back.into(0)); })[0];
}

DTensor mean(const DTensor& x) { return sum(x) / static_cast<float>(product(x.shape())); }

DTensor sum(const OpArgument& x, const std::vector<int>& dims, bool keep_dims) {
  DimMask summed(x.ndim());
  for (const int dim : dims) {
    const size_t index = dim_index("sum", dim, x.ndim());
    check(!summed[index], "sum: dimension {} is named twice.", index);
    summed[index] = true;
  }
  std::string kept = dim_letters("sum", x.ndim(), summed);
  if (!keep_dims) std::erase(kept, '_');
  OpCall op("sum", {.factors = dim_letters("sum", x.ndim()) + " -> " + kept, .linear = true}, {x});
  emit_sum_over(op.mesh(), op.input(0), summed, write_to(op.output(0)));
  return op.finish([summed](OpBackward& back) {
    const Tensor& grad = back.grad();
    emit_broadcast_map(back.mesh(), "sum.backward", formulas::Identity{}, {{contiguous(back.mesh(), grad), summed}},
                       back.into(0));
  })[0];
}

DTensor mean(const OpArgument& x, const std::vector<int>& dims, bool keep_dims) {
  int64_t count = 1;
  for (const int dim : dims) count *= x.shape()[dim_index("mean", dim, x.ndim())];
  return sum(x, dims, keep_dims) / static_cast<float>(count);
}

}  // namespace weft
