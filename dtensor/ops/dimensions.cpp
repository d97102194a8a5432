#include "weft/dtensor/ops/dimensions.h"

#include <algorithm>
#include <numeric>

#include "weft/dtensor/relocate.h"
#include "weft/runtime/error.h"

namespace weft::detail {
namespace {

void check_ndim(std::string_view op, size_t ndim) {
  check(ndim <= Strides::kMaxDims + 1, "{}: it takes at most {} dimensions, not {}; reshape the tensor first.", op,
        Strides::kMaxDims + 1, ndim);
}

/// Whether the dimensions before `split` are all flagged or none of them, and so are the rest.
bool splits_at(const DimMask& dims, size_t split) {
  for (size_t dim = 1; dim < dims.size(); ++dim) {
    if (dim != split && dims[dim] != dims[dim - 1]) return false;
  }
  return true;
}

/// The matrix of the dimensions before `split` by the rest, leaving out those in `without`.
Shape matrix_shape(const Shape& shape, size_t split, const DimMask& without = {}) {
  Shape matrix{1, 1};
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (without.empty() || !without[dim]) matrix[dim >= split ? 1 : 0] *= shape[dim];
  }
  return matrix;
}

/// The last place where all the masks split, if there is one.
std::optional<size_t> find_split(const std::vector<DimMask>& masks) {
  for (size_t split = std::max<size_t>(masks[0].size(), 1); split-- > 0;) {
    if (std::ranges::all_of(masks, [&](const DimMask& dims) { return splits_at(dims, split); })) return split;
  }
  return std::nullopt;
}

bool any(const DimMask& dims) { return std::ranges::count(dims, true) > 0; }

Tensor gathered(const DeviceMesh& mesh, const char* name, const Tensor& in, const Shape& shape,
                const std::vector<int64_t>& strides) {
  Tensor out = Tensor::empty(mesh.device(), shape, in.dtype());
  emit_kernel(mesh, name, &Kernels::gather, {.in = contiguous(mesh, in), .out = write_to(out)}, walk(shape, strides));
  return out;
}

}  // namespace

size_t dim_index(std::string_view op, int dim, size_t ndim) {
  const auto count = static_cast<int>(ndim);
  check(-count <= dim && dim < count, "{}: a tensor of {} dimensions has no dimension {}.", op, ndim, dim);
  return (dim + count) % count;
}

std::string dim_letters(std::string_view op, size_t ndim, const DimMask& blank) {
  check_ndim(op, ndim);
  std::string letters;
  for (size_t dim = 0; dim < ndim; ++dim) letters += !blank.empty() && blank[dim] ? '_' : static_cast<char>('a' + dim);
  return letters;
}

Shape broadcast_shapes(std::string_view op, const Shape& a, const Shape& b) {
  Shape shape = a.size() >= b.size() ? a : b;
  const Shape& shorter = a.size() >= b.size() ? b : a;
  for (size_t back = 1; back <= shorter.size(); ++back) {
    int64_t& extent = shape[shape.size() - back];
    const int64_t other = shorter[shorter.size() - back];
    if (extent == 1) extent = other;
    if (other != extent && other != 1) {
      fail("{}: the shapes {} and {} don't broadcast: from the last dimension back, extents must be equal or 1.", op,
           to_string(a), to_string(b));
    }
  }
  return shape;
}

DimMask repeated_dims(const Shape& part, const Shape& whole) {
  DimMask dims(whole.size(), true);
  for (size_t dim = whole.size() - part.size(), own = 0; dim < whole.size(); ++dim)
    dims[dim] = part[own++] != whole[dim];
  return dims;
}

std::vector<int64_t> strides_of(const Shape& shape) {
  std::vector<int64_t> strides(shape.size());
  std::exclusive_scan(shape.rbegin(), shape.rend(), strides.rbegin(), int64_t{1}, std::multiplies{});
  return strides;
}

Strides walk(const Shape& shape, const std::vector<int64_t>& strides) {
  check_ndim("a strided kernel", shape.size());
  Strides result;
  if (shape.empty()) return result;
  result.col_stride = strides.back();
  for (size_t dim = shape.size() - 1; dim-- > 0; ++result.dims) {
    result.extent[result.dims] = shape[dim];
    result.stride[result.dims] = strides[dim];
  }
  return result;
}

Tensor permuted(const DeviceMesh& mesh, const Tensor& in, const std::vector<size_t>& order) {
  const std::vector<int64_t> own = strides_of(in.shape());
  Shape shape;
  std::vector<int64_t> strides;
  for (const size_t dim : order) {
    shape.push_back(in.shape()[dim]);
    strides.push_back(own[dim]);
  }
  return gathered(mesh, "permute", in, shape, strides);
}

Tensor repeated(const DeviceMesh& mesh, const Tensor& in, const Shape& shape, const DimMask& dims) {
  Shape own = shape;
  for (size_t dim = 0; dim < shape.size(); ++dim) own[dim] = dims[dim] ? 1 : shape[dim];
  std::vector<int64_t> strides = strides_of(own);
  for (size_t dim = 0; dim < shape.size(); ++dim) strides[dim] = dims[dim] ? 0 : strides[dim];
  return gathered(mesh, "repeat", in, shape, strides);
}

void emit_reshaped(const DeviceMesh& mesh, const Operand& out, const Shape& shape,
                   const std::function<void(const Operand&)>& emit) {
  if (!out.tensor) return;
  if (out.tensor.contiguous()) return emit({out.tensor.reshape(shape), out.access});
  const Tensor staged = Tensor::empty(mesh.device(), shape, out.tensor.dtype());
  emit(write_to(staged));
  emit_copy(mesh, staged.reshape(out.tensor.shape()), out);
}

void emit_sum_over(const DeviceMesh& mesh, const Tensor& in, const DimMask& dims, const Operand& out) {
  if (!out.tensor) return;
  const std::optional<size_t> split = find_split({dims});
  if (!split) {
    std::vector<size_t> order(dims.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_partition(order, [&](size_t dim) { return dims[dim]; });
    DimMask leading(dims.size());
    std::fill_n(leading.begin(), std::ranges::count(dims, true), true);
    return emit_sum_over(mesh, permuted(mesh, in, order), leading, out);
  }
  const Tensor matrix =
      (*split + 1 == dims.size() ? in : contiguous(mesh, in)).reshape(matrix_shape(in.shape(), *split));
  emit_reshaped(mesh, out, matrix_shape(in.shape(), *split, dims),
                [&](const Operand& sums) { any(dims) ? emit_sum(mesh, matrix, sums) : emit_copy(mesh, matrix, sums); });
}

void emit_broadcast_map(const DeviceMesh& mesh, const char* name, const Formula& formula,
                        const std::vector<Broadcast>& inputs, const Operand& out) {
  if (!out.tensor) return;
  const Shape& shape = out.tensor.shape();
  std::vector<DimMask> masks{DimMask(shape.size())};
  for (const Broadcast& input : inputs) masks.push_back(input.dims.empty() ? masks[0] : input.dims);
  const size_t split = find_split(masks).value_or(shape.size() - 1);

  // A kernel repeats a row or a column by itself. Anything else is written out first.
  const bool keeps_rows = split + 1 >= shape.size();
  std::vector<Operand> operands;
  for (const auto& [tensor, dims] : inputs) {
    if (!splits_at(dims, split)) {
      operands.emplace_back(repeated(mesh, tensor, shape, dims).reshape(matrix_shape(shape, split)));
    } else {
      const bool as_it_lies = keeps_rows && !any(dims);
      operands.emplace_back((as_it_lies ? tensor : contiguous(mesh, tensor)).reshape(matrix_shape(shape, split, dims)));
    }
  }
  const auto emit = [&](const Operand& result) {
    operands.push_back(result);
    emit_map(mesh, name, formula, operands);
  };
  keeps_rows ? emit(out) : emit_reshaped(mesh, out, matrix_shape(shape, split), emit);
}

std::vector<Tensor> gather_side_by_side(const DeviceMesh& mesh, const std::vector<Tensor>& parts,
                                        const std::vector<Split>& splits) {
  std::vector<Move> moves;
  for (const Tensor& part : parts) {
    Move& move = moves.emplace_back(Move{part, part.shape(), Layout::replicated(2), Layout::replicated(2)});
    for (const Split& split : splits) {
      move.from.dims[1].push_back({split.axis});
      move.shape[1] *= mesh.shape()[split.axis].size;
    }
  }
  return relocate(mesh, moves);
}

}  // namespace weft::detail
