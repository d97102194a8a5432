#pragma once

#include <functional>
#include <string>
#include <vector>

#include "weft/dtensor/emit.h"
#include "weft/dtensor/layout.h"

// Local work on any number of dimensions, in terms of kernels that see matrices. What is emitted depends on which
// dimensions take part and never on their extents, so it is alike on ranks that hold different shards.

namespace weft::detail {

/// A flag for each dimension.
using DimMask = std::vector<bool>;

/// `dim`, which counts from the end if it is negative, as an index below `ndim`.
size_t dim_index(std::string_view op, int dim, size_t ndim);

/// A different letter for each of `ndim` dimensions, and "_" for those in `blank`.
std::string dim_letters(std::string_view op, size_t ndim, const DimMask& blank = {});

/// What two shapes broadcast to, by NumPy's rules.
Shape broadcast_shapes(std::string_view op, const Shape& a, const Shape& b);
/// The dimensions of `whole` along which a tensor of shape `part` repeats.
DimMask repeated_dims(const Shape& part, const Shape& whole);

/// The row-major strides of a contiguous array.
std::vector<int64_t> strides_of(const Shape& shape);
/// For a kernel that walks a block of `shape` in an array with `strides`.
Strides walk(const Shape& shape, const std::vector<int64_t>& strides);

/// A new tensor whose dimension i is dimension order[i] of `in`.
Tensor permuted(const DeviceMesh& mesh, const Tensor& in, const std::vector<size_t>& order);
/// A new tensor of `shape`, from the elements of `in` repeated along `dims`.
Tensor repeated(const DeviceMesh& mesh, const Tensor& in, const Shape& shape, const DimMask& dims);

/// Sums `in` over `dims` into `out`, which has the remaining elements in any shape, or is absent.
void emit_sum_over(const DeviceMesh& mesh, const Tensor& in, const DimMask& dims, const Operand& out);

/// An input of a formula, and the dimensions of the output along which it repeats.
struct Broadcast {
  Tensor tensor;
  DimMask dims;
};

/// `emit_map` with one output, and inputs that repeat along any dimensions.
void emit_broadcast_map(const DeviceMesh& mesh, const char* name, const Formula& formula,
                        const std::vector<Broadcast>& inputs, const Operand& out);

/// Calls `emit` with `out` as a tensor of `shape`, by way of a copy if it has no such view. Nothing if it is absent.
void emit_reshaped(const DeviceMesh& mesh, const Operand& out, const Shape& shape,
                   const std::function<void(const Operand&)>& emit);

/// Each of the matrices `parts`, beside its counterparts on all the ranks along the axes of `splits`.
std::vector<Tensor> gather_side_by_side(const DeviceMesh& mesh, const std::vector<Tensor>& parts,
                                        const std::vector<Split>& splits);

}  // namespace weft::detail
