#include "weft/dtensor/ops/reduce.h"

#include "weft/dtensor/op.h"
#include "weft/dtensor/ops/elementwise.h"

namespace weft {

DTensor sum(const DTensor& x) {
  OpCall op("sum", {.factors = "... -> ", .linear = true}, {x});
  op.common_type({0});
  emit_sum(op.mesh(), op.input(0), write_to(op.output(0, DType::f32)));
  return op.finish([](OpBackward& back) { emit_copy(back.mesh(), back.grad(), back.into(0)); })[0];
}

DTensor mean(const DTensor& x) { return sum(x) * (1.0F / static_cast<float>(product(x.shape()))); }

}  // namespace weft
