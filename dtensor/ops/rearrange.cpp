#include "weft/dtensor/ops/rearrange.h"

#include <algorithm>
#include <numeric>

#include "weft/dtensor/op.h"
#include "weft/dtensor/ops/dimensions.h"
#include "weft/runtime/error.h"

namespace weft {

using namespace detail;

namespace {

std::string letters_without(std::string_view op, size_t ndim, size_t dim) {
  return dim_letters(op, ndim).replace(dim, 1, "_");
}

Tensor sectionable(const DeviceMesh& mesh, const Tensor& tensor, size_t dim) {
  return dim + 1 == tensor.shape().size() ? tensor : contiguous(mesh, tensor);
}

/// Copies all of `part` to `range` of dimension `dim` of `whole`.
void emit_insert(const DeviceMesh& mesh, const Tensor& part, size_t dim, Range range, const Operand& whole) {
  emit_copy(mesh, sectionable(mesh, part, dim).section(dim, {0, range.size()}),
            {whole.tensor.section(dim, range), whole.access});
}

/// The reverse.
void emit_extract(const DeviceMesh& mesh, const Tensor& whole, size_t dim, Range range, const Operand& part) {
  const Tensor from = whole.section(dim, range);
  emit_reshaped(mesh, part, from.shape(), [&](const Operand& to) { emit_copy(mesh, from, to); });
}

}  // namespace

DTensor permute(const OpArgument& x, const std::vector<int>& order) {
  std::vector<size_t> dims, inverse(x.ndim(), x.ndim());
  const std::string letters = dim_letters("permute", x.ndim());
  std::string result;
  for (const int dim : order) {
    dims.push_back(dim_index("permute", dim, x.ndim()));
    inverse[dims.back()] = result.size();
    result += letters[dims.back()];
  }
  check(dims.size() == x.ndim() && std::ranges::count(inverse, x.ndim()) == 0,
        "permute: the order {} must name each dimension of {} once.", to_string(Shape(order.begin(), order.end())),
        describe_shape(x));
  if (result == letters) return x;

  OpCall op("permute", {.factors = letters + " -> " + result, .linear = true}, {x});
  op.set_output(0, permuted(op.mesh(), op.input(0), dims));
  return op.finish([inverse](OpBackward& back) { back.pass(0, permuted(back.mesh(), back.grad(), inverse)); })[0];
}

DTensor transpose(const OpArgument& x, int first, int second) {
  std::vector<int> order(x.ndim());
  std::iota(order.begin(), order.end(), 0);
  std::swap(order[dim_index("transpose", first, x.ndim())], order[dim_index("transpose", second, x.ndim())]);
  return permute(x, order);
}

DTensor broadcast_to(const OpArgument& x, const Shape& shape) {
  if (x.shape() == shape) return x;
  check(broadcast_shapes("broadcast_to", x.shape(), shape) == shape, "broadcast_to: {} can't shrink to {}.",
        describe_shape(x), to_string(shape));
  const DimMask dims = repeated_dims(x.shape(), shape);
  const std::string letters = dim_letters("broadcast_to", shape.size(), dims);
  Sharding sharding = propagate(
      "broadcast_to",
      {.factors = letters.substr(shape.size() - x.ndim()) + " -> " + letters, .linear = true, .output_shapes = {shape}},
      std::vector<DTensor>{x});
  sharding.repeats = true;
  OpCall op("broadcast_to", std::move(sharding), {x});
  op.set_output(0, repeated(op.mesh(), op.input(0), op.output_shape(0), dims));
  return op.finish([dims](OpBackward& back) { emit_sum_over(back.mesh(), back.grad(), dims, back.into(0)); })[0];
}

DTensor slice(const OpArgument& x, int dim, int64_t begin, int64_t end) {
  const size_t cut = dim_index("slice", dim, x.ndim());
  const int64_t extent = x.shape()[cut];
  const Range range{begin < 0 ? begin + extent : begin, end < 0 ? end + extent : end};
  check(0 <= range.begin && range.begin <= range.end && range.end <= extent,
        "slice: {} to {} is not a range within dimension {} of {}.", begin, end, dim, describe_shape(x));
  if (range.size() == extent) return x;

  Shape shape = x.shape();
  shape[cut] = range.size();
  const std::string letters = letters_without("slice", x.ndim(), cut);
  OpCall op("slice", {.factors = letters + " -> " + letters, .linear = true, .output_shapes = {shape}}, {x});
  emit_extract(op.mesh(), sectionable(op.mesh(), op.input(0), cut), cut, range, write_to(op.output(0)));
  return op.finish([cut, range](OpBackward& back) {
    const Operand into = back.into(0);
    emit_reshaped(back.mesh(), into, into.tensor.shape(), [&](const Operand& whole) {
      if (whole.access == Access::write) emit_map(back.mesh(), "zero", formulas::Fill{}, {whole});
      emit_insert(back.mesh(), back.grad(), cut, range, add_to(whole.tensor));
    });
  })[0];
}

DTensor concatenate(const std::vector<DTensor>& parts, int dim) {
  check(!parts.empty(), "concatenate: it needs at least one tensor.");
  const size_t cut = dim_index("concatenate", dim, parts[0].ndim());
  const std::string letters = letters_without("concatenate", parts[0].ndim(), cut);
  Signature signature{.linear = true, .output_shapes = {parts[0].shape()}};
  std::vector<Range> ranges;
  int64_t extent = 0;
  for (const DTensor& part : parts) {
    check(part.ndim() == parts[0].ndim() && part.dtype() == parts[0].dtype(),
          "concatenate: {}{} and {}{} must have one type and one number of dimensions.", name_of(parts[0].dtype()),
          to_string(parts[0].shape()), name_of(part.dtype()), describe_shape(part));
    signature.factors += (ranges.empty() ? "" : ", ") + letters;
    ranges.push_back({extent, extent + part.shape()[cut]});
    extent = ranges.back().end;
  }
  signature.factors += " -> " + letters;
  signature.output_shapes[0][cut] = extent;

  OpCall op("concatenate", signature, parts);
  const Tensor out = op.output(0);
  for (size_t i = 0; i < parts.size(); ++i) emit_insert(op.mesh(), op.input(i), cut, ranges[i], write_to(out));
  return op.finish([cut, ranges](OpBackward& back) {
    const Tensor grad = sectionable(back.mesh(), back.grad(), cut);
    for (size_t i = 0; i < ranges.size(); ++i) emit_extract(back.mesh(), grad, cut, ranges[i], back.into(i));
  })[0];
}

}  // namespace weft
