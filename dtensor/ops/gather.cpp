#include "weft/dtensor/ops/gather.h"

#include "weft/dtensor/op.h"
#include "weft/dtensor/ops/dimensions.h"
#include "weft/dtensor/ops/rearrange.h"
#include "weft/runtime/error.h"

namespace weft {

using namespace detail;

namespace {

/// This rank's part of an index into dimension `dim` of an op's first input. The index is the op's second input.
struct LocalIndex {
  LocalIndex(OpCall& op, size_t along) : mesh(op.mesh()), index(contiguous(mesh, op.input(1))) {
    const Range held = op.input_range(0, along);
    dim = {held.begin, held.size(), op.inputs()[0].shape()[along], index.shape()[along],
           product(std::span(index.shape()).subspan(along + 1))};
    // An index counts from the start of the whole dimension, so a pipeline must not cut that one into micro-batches.
    op.note_constant(static_cast<double>(dim.size));
  }

  /// Writes the elements of `from` that the index names to the contiguous `out`.
  void emit_take(const char* name, const Tensor& from, const Tensor& out) const {
    emit_kernel(mesh, name, &Kernels::take_along, {contiguous(mesh, from), index, write_to(out)}, dim);
  }

  /// Gives `out` the sum of `base`, if there is one, and of `terms` at the places that the index names.
  void emit_add(const char* name, const Tensor& base, const Tensor& terms, const Operand& out) const {
    const bool in_place = out.tensor.contiguous() && out.tensor.dtype() != DType::bf16;
    const Tensor sums = in_place ? out.tensor : Tensor::empty(mesh.device(), out.tensor.shape(), DType::f32);
    if (base) {
      emit_copy(mesh, base, write_to(sums));
    } else if (!in_place || out.access == Access::write) {
      emit_map(mesh, "zero", formulas::Fill{}, {write_to(sums)});
    }
    emit_kernel(mesh, name, &Kernels::add_along, {contiguous(mesh, terms), index, add_to(sums)}, dim);
    if (!in_place) emit_copy(mesh, sums, out);
  }

  DeviceMesh mesh;
  Tensor index;
  IndexedDimension dim;
};

/// Checks that `index` fits in `x`, except along dimension `skipped`.
void check_index(const char* op, const DTensor& x, const DTensor& index, size_t skipped) {
  check(index.dtype() == DType::i32, "{}: the index must be i32, not {}.", op, name_of(index.dtype()));
  bool fits = index.ndim() == x.ndim();
  for (size_t dim = 0; fits && dim < x.ndim(); ++dim) fits = dim == skipped || index.shape()[dim] <= x.shape()[dim];
  check(fits, "{}: an index of shape {} doesn't fit {}; it needs as many dimensions, and may not be larger{}.", op,
        describe_shape(index), describe_shape(x),
        skipped < x.ndim() ? fmt::format(" except in dimension {}", skipped) : "");
}

/// The corner of `x` that is as large as `index`, except along dimension `skipped`.
DTensor trimmed_to(DTensor x, const DTensor& index, size_t skipped) {
  for (size_t dim = 0; dim < x.ndim(); ++dim) {
    if (dim != skipped) x = slice(x, static_cast<int>(dim), 0, index.shape()[dim]);
  }
  return x;
}

/// The letters of x, and those of the index, which has its own factor along `dim`.
std::pair<std::string, std::string> indexing_letters(const char* op, size_t ndim, size_t dim) {
  const std::string letters = dim_letters(op, ndim);
  return {letters, std::string(letters).replace(dim, 1, "z")};
}

}  // namespace

DTensor gather(const OpArgument& x, int dim, const DTensor& index) {
  const size_t along = dim_index("gather", dim, x.ndim());
  check_index("gather", x, index, along);
  const auto [whole, picked] = indexing_letters("gather", x.ndim(), along);
  OpCall op("gather", {whole + ", " + picked + " -> " + picked}, {trimmed_to(x, index, along), index});
  const LocalIndex local(op, along);
  local.emit_take("gather", op.input(0), op.output(0));
  return op.finish([local](OpBackward& back) {
    const Tensor& grad = back.grad();
    local.emit_add("gather.backward", {}, grad, back.into(0));
  })[0];
}

DTensor scatter_add(const OpArgument& x, int dim, const DTensor& index, const DTensor& source) {
  const size_t along = dim_index("scatter_add", dim, x.ndim());
  check_index("scatter_add", x, index, along);
  check_index("scatter_add", source, index, source.ndim());
  check(x.dtype() == source.dtype(), "scatter_add: x is {}, but the source {}; cast one of them.", name_of(x.dtype()),
        name_of(source.dtype()));
  // What lies beyond the index in another dimension is only copied.
  for (int other = 0; other < static_cast<int>(x.ndim()); ++other) {
    const int64_t reached = index.shape()[other], extent = x.shape()[other];
    if (other == static_cast<int>(along) || reached == extent) continue;
    const DTensor near = scatter_add(slice(x, other, 0, reached), dim, index, source);
    return concatenate({near, slice(x, other, reached, extent)}, other);
  }

  const auto [whole, picked] = indexing_letters("scatter_add", x.ndim(), along);
  OpCall op("scatter_add", {.factors = whole + ", " + picked + ", " + picked + " -> " + whole, .addends = {0}},
            {x, index, trimmed_to(source, index, source.ndim())});
  const LocalIndex local(op, along);
  // If the terms were those of the samples, each micro-batch would add x again.
  op.note_constant(static_cast<double>(index.shape()[along]));
  local.emit_add("scatter_add", op.input(0), op.input(2), write_to(op.output(0)));
  return op.finish([local](OpBackward& back) {
    const Tensor& grad = back.grad();
    back.pass(0, grad);
    if (!back.needs(2)) return;
    const Tensor taken = Tensor::empty(grad.device(), local.index.shape(), grad.dtype());
    local.emit_take("scatter_add.backward", grad, taken);
    back.pass(2, taken);
  })[0];
}

}  // namespace weft
