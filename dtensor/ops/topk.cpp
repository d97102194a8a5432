#include "weft/dtensor/ops/topk.h"

#include <algorithm>

#include "weft/dtensor/op.h"
#include "weft/dtensor/ops/compare.h"
#include "weft/dtensor/ops/dimensions.h"
#include "weft/dtensor/ops/elementwise.h"
#include "weft/dtensor/ops/gather.h"
#include "weft/dtensor/ops/rearrange.h"
#include "weft/dtensor/ops/reduce.h"
#include "weft/dtensor/ops/reshape.h"
#include "weft/runtime/error.h"

namespace weft {

using namespace detail;

namespace {

/// The indices of the best `k` along dimension `dim`.
DTensor best_indices(const char* name, const DTensor& x, int64_t k, int dim, bool largest) {
  const size_t along = dim_index(name, dim, x.ndim());
  const int64_t extent = x.shape()[along];
  check(0 <= k && k <= extent, "{}: it can't take {} of the {} elements along dimension {} of {}.", name, k, extent,
        along, describe_shape(x));
  check(extent <= INT32_MAX, "{}: an i32 can't hold the indices of {} elements.", name, extent);
  if (along + 1 != x.ndim()) return transpose(best_indices(name, transpose(x, dim, -1), k, -1, largest), dim, -1);

  Shape shape = x.shape();
  shape.back() = k;
  Sharding sharding = propagate(name, {.factors = "... d -> ... _", .output_shapes = {shape}}, {&x, 1});
  sharding.outputs[0].layout.partial = 0;  // Every shard of the last dimension ends up with the whole answer.
  OpCall op(name, std::move(sharding), {x});
  // The result is no sum over that dimension, so a pipeline must not cut it into micro-batches.
  op.note_constant(static_cast<double>(extent));
  const DeviceMesh& mesh = op.mesh();
  const Tensor in = op.input(0), out = op.output(0, DType::i32);
  const TopkOptions options{op.input_range(0, along).begin, largest};
  const std::vector<Split>& splits = op.inputs()[0].layout().dims[along];
  if (splits.empty()) {
    emit_kernel(mesh, name, &Kernels::topk, {.in = in, .indices = write_to(out)}, options);
    return op.finish()[0];
  }
  const Tensor keys = Tensor::empty(mesh.device(), {in.rows(), k}, DType::i32);
  const Tensor indices = Tensor::empty(mesh.device(), {in.rows(), k}, DType::i32);
  emit_kernel(mesh, name, &Kernels::topk, {.in = in, .keys = write_to(keys), .indices = write_to(indices)}, options);
  const std::vector<Tensor> all = gather_side_by_side(mesh, {keys, indices}, splits);
  emit_kernel(mesh, name, &Kernels::topk, {.in = all[0], .labels = all[1], .indices = write_to(out)}, {});
  return op.finish()[0];
}

DTensor without_dim(const DTensor& x, int dim) {
  Shape shape = x.shape();
  shape.erase(shape.begin() + static_cast<int64_t>(dim_index("max", dim, x.ndim())));
  return reshape(x, shape);
}

/// The largest element, with no gradient.
DTensor largest_element(const DTensor& x) {
  const auto is_sharded = [](const std::vector<Split>& splits) { return !splits.empty(); };
  // Flattening would move the shards of any dimension but the first.
  const bool flattens = x.ndim() < 2 || std::none_of(x.layout().dims.begin() + 1, x.layout().dims.end(), is_sharded);
  return flattens ? max(flatten(x), 0).values : largest_element(max(x, -1).values);
}

/// `value`, whose gradient goes to `proxy`. Neither has dimensions.
DTensor with_gradient_of(const DTensor& value, const DTensor& proxy) {
  OpCall op("max", {", -> "}, {value, proxy});
  emit_copy(op.mesh(), op.input(0), write_to(op.output(0)));
  return op.finish([](OpBackward& back) { back.pass(1, back.grad()); })[0];
}

}  // namespace

ValuesAndIndices topk(const OpArgument& x, int64_t k, int dim, bool largest) {
  const DTensor indices = best_indices("topk", x, k, dim, largest);
  return {gather(x, dim, indices), indices};
}

ValuesAndIndices max(const OpArgument& x, int dim, bool keep_dim) {
  const DTensor indices = best_indices("max", x, 1, dim, true), values = gather(x, dim, indices);
  if (keep_dim) return {values, indices};
  return {without_dim(values, dim), without_dim(indices, dim)};
}

DTensor max(const DTensor& x) {
  DTensor top = largest_element(x.detach());
  if (!x.requires_grad()) return top;
  // NOLINTNEXTLINE(misc-redundant-expression): it finds NaN, which is the top if there is any.
  const DTensor ties = (x == top) | (x != x), total = sum(where(ties, x, 0));
  return with_gradient_of(top, total / sum(ties));
}

DTensor argmax(const OpArgument& x, int dim, bool keep_dim) {
  const DTensor indices = best_indices("argmax", x, 1, dim, true);
  return keep_dim ? indices : without_dim(indices, dim);
}

DTensor argmax(const DTensor& x) { return argmax(flatten(x), 0); }

}  // namespace weft
