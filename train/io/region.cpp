#include "weft/train/io/region.h"

#include <algorithm>
#include <cstring>

namespace weft::detail {

Region whole_region(const Shape& shape) {
  Region region;
  for (const int64_t extent : shape) region.push_back({0, extent});
  return region;
}

Shape shape_of(const Region& region) {
  Shape shape;
  for (const Range& range : region) shape.push_back(range.size());
  return shape;
}

Region intersection(const Region& a, const Region& b) {
  Region shared;
  for (size_t dim = 0; dim < a.size(); ++dim) {
    const int64_t begin = std::max(a[dim].begin, b[dim].begin);
    shared.push_back({begin, std::max(begin, std::min(a[dim].end, b[dim].end))});
  }
  return shared;
}

Region stacked_at(int64_t index, Region region) {
  region.insert(region.begin(), {index, index + 1});
  return region;
}

std::vector<Region> split_region(const Region& region, int64_t elements) {
  if (region.empty()) return {region};
  const int64_t size = product(shape_of(region));
  if (size == 0) return {};
  std::vector<Region> parts;
  const int64_t row_size = size / region[0].size();
  if (row_size > elements && region.size() > 2) {
    const std::vector<Region> within = split_region({region.begin() + 1, region.end()}, elements);
    for (int64_t index = region[0].begin; index < region[0].end; ++index) {
      for (const Region& part : within) parts.push_back(stacked_at(index, part));
    }
    return parts;
  }
  const int64_t rows = std::max<int64_t>(1, elements / row_size);
  for (int64_t row = region[0].begin; row < region[0].end; row += rows) {
    parts.push_back(region);
    parts.back()[0] = {row, std::min(row + rows, region[0].end)};
  }
  return parts;
}

Range span_within(const Region& part, const Region& outer) {
  int64_t first = 0, last = 0;
  for (size_t dim = 0; dim < part.size(); ++dim) {
    first = first * outer[dim].size() + part[dim].begin - outer[dim].begin;
    last = last * outer[dim].size() + part[dim].end - 1 - outer[dim].begin;
  }
  return {first, last + 1};
}

void for_each_shared_run(const Region& a, const Region& b,
                         const std::function<void(int64_t, int64_t, int64_t)>& visit) {
  const Region shared = intersection(a, b);
  if (product(shape_of(shared)) == 0) return;

  // A run spans the trailing dimensions in which the regions are equal, and the one before them.
  size_t outer_dims = shared.size();
  int64_t run = 1;
  while (outer_dims > 0) {
    run *= shared[--outer_dims].size();
    if (a[outer_dims] != b[outer_dims]) break;
  }

  Region cursor = shared;
  for (bool more = true; more;) {
    visit(span_within(cursor, a).begin, span_within(cursor, b).begin, run);
    more = false;
    for (size_t dim = outer_dims; dim-- > 0 && !more;) {
      more = ++cursor[dim].begin < shared[dim].end;
      if (!more) cursor[dim].begin = shared[dim].begin;
    }
  }
}

void transpose_elements(const Region& region, const std::byte* from, std::byte* to, int64_t size) {
  const int64_t rows = region[0].size(), cols = region[1].size();
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < cols; ++col)
      std::memcpy(to + (col * rows + row) * size, from + (row * cols + col) * size, size);
  }
}

}  // namespace weft::detail
