#include "weft/dtensor/ops/create.h"

#include <algorithm>
#include <cmath>

#include "weft/dtensor/op.h"
#include "weft/dtensor/ops/elementwise.h"
#include "weft/dtensor/ops/pointwise.h"
#include "weft/runtime/error.h"

namespace weft {

using namespace detail;

namespace {

/// An op that makes a replicated tensor from nothing. Its input only names the mesh, and is never read.
OpCall creation(const char* name, const DeviceMesh& mesh, const Shape& shape, bool repeats) {
  const std::vector inputs{scalar(mesh, 1)};
  Sharding sharding =
      propagate(name, {.factors = " -> " + std::string(shape.size(), '_'), .output_shapes = {shape}}, inputs);
  sharding.repeats = repeats;
  return {name, std::move(sharding), inputs};
}

}  // namespace

DTensor full(const DeviceMesh& mesh, const Shape& shape, Number value, std::optional<DType> dtype) {
  check(std::ranges::all_of(shape, [](int64_t extent) { return extent >= 0; }),
        "full: the shape {} has a negative extent.", to_string(shape));
  OpCall op = creation("full", mesh, shape, /*repeats=*/true);
  op.note_constant(value.value);
  emit_fill(op.mesh(), "full", value, op.output(0, dtype.value_or(value.dtype())));
  return op.finish()[0];
}

DTensor full_like(const DTensor& x, Number value, std::optional<DType> dtype) {
  // Only the shape of x matters, so a partial sum is not added up.
  Sharding sharding = propagate("full_like", {"... -> ..."}, {&x, 1});
  sharding.inputs[0].layout = x.layout();
  OpCall op("full_like", std::move(sharding), {x});
  op.note_constant(value.value);
  emit_fill(op.mesh(), "full_like", value, op.output(0, dtype));
  return op.finish()[0];
}

DTensor arange(const DeviceMesh& mesh, Number start, Number end, Number step) {
  const double count = std::ceil((end.value - start.value) / step.value);
  check(std::isfinite(step.value) && count >= 0 && count <= INT32_MAX,
        "arange: steps of {} don't lead from {} to {} within 2^31 elements.", step.value, start.value, end.value);
  const bool whole = start.is_integer && end.is_integer && step.is_integer;
  const double last = start.value + std::max(count - 1, 0.0) * step.value;
  check(!whole || (std::min(start.value, last) >= INT32_MIN && std::max(start.value, last) <= INT32_MAX),
        "arange: an i32 can't hold the numbers from {} to {}; pass floats.", start.value, last);
  OpCall op = creation("arange", mesh, {static_cast<int64_t>(count)}, /*repeats=*/false);
  for (const double constant : {start.value, count, step.value}) op.note_constant(constant);
  emit_kernel(op.mesh(), "arange", &Kernels::arange, {write_to(op.output(0, whole ? DType::i32 : DType::f32))},
              {start.value, step.value});
  return op.finish()[0];
}

}  // namespace weft
