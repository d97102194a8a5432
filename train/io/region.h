#pragma once

#include <cstddef>
#include <functional>
#include <vector>

#include "weft/runtime/shape.h"

namespace weft::detail {

/// A box within a tensor: the indices that it spans in each dimension. Its elements are stored in row-major order.
using Region = std::vector<Range>;

Region whole_region(const Shape& shape);
Shape shape_of(const Region& region);
Region intersection(const Region& a, const Region& b);
/// `region` of the tensor that has this index in a stack, as a region of the stack.
Region stacked_at(int64_t index, Region region);

/// Cuts `region` along its first dimension into parts of about `elements` each, so that a tensor of any size can pass
/// through a small buffer. A stack of larger matrices is cut within each. Gives nothing for an empty region.
std::vector<Region> split_region(const Region& region, int64_t elements = 1 << 18);

/// From the first to the last element of `part`, which isn't empty, in the storage of `outer`, which contains it.
Range span_within(const Region& part, const Region& outer);

/// Calls `visit(index in a, index in b, count)` for each stretch of elements that both regions hold and that is
/// contiguous in the storage of both.
void for_each_shared_run(const Region& a, const Region& b, const std::function<void(int64_t, int64_t, int64_t)>& visit);

/// Writes to `to` the transpose of a region of two dimensions whose elements, of `size` bytes each, are at `from`.
void transpose_elements(const Region& region, const std::byte* from, std::byte* to, int64_t size);

}  // namespace weft::detail
