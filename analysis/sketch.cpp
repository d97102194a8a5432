#include "weft/analysis/sketch.h"

#include <algorithm>
#include <cmath>

#include "weft/runtime/custom_kernel.h"

namespace weft::detail {

int64_t first_index(int64_t row, const Shape& shape, const std::vector<Range>& ranges) {
  if (shape.empty()) return 0;
  int64_t index = ranges.back().begin, stride = shape.back();
  for (size_t dim = shape.size() - 1; dim-- > 0; row /= ranges[dim].size(), stride *= shape[dim]) {
    index += (ranges[dim].begin + row % ranges[dim].size()) * stride;
  }
  return index;
}

CountSketch CountSketch::of(Device& device, const View& view, const Shape& shape, const std::vector<Range>& ranges) {
  constexpr int64_t kElementsAtATime = 1 << 20;
  CountSketch sketch;
  if (view.size() == 0) return sketch;
  const int64_t width = size_of(view.dtype), rows_at_a_time = ceil_div(kElementsAtATime, view.stride);
  std::vector<std::byte> host;
  for (int64_t first = 0; first < view.rows; first += rows_at_a_time) {
    const int64_t rows = std::min(rows_at_a_time, view.rows - first);
    host.resize(((rows - 1) * view.stride + view.cols) * width);
    device.download(host.data(), static_cast<const std::byte*>(view.data) + first * view.stride * width, host.size());
    const View block{host.data(), rows, view.cols, view.stride, view.dtype};
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t index = first_index(first + row, shape, ranges);
      for (int64_t col = 0; col < view.cols; ++col) sketch.add(index + col, read_element(block, row, col));
    }
  }
  return sketch;
}

void CountSketch::add(uint64_t index, double value) {
  uint64_t hash = (index + 1) * 0x9e3779b97f4a7c15;
  hash = (hash ^ hash >> 32) * 0xd6e8feb86659fd93;
  sums[hash >> 58] += value * (static_cast<double>(hash >> 56 & 2) - 1);
  squares += value * value;
}

CountSketch& CountSketch::operator+=(const CountSketch& other) {
  std::ranges::transform(sums, other.sums, sums.begin(), std::plus());
  squares += other.squares;
  return *this;
}

double CountSketch::distance_to(const CountSketch& other) const {
  double total = 0;
  for (size_t i = 0; i < sums.size(); ++i) total += (sums[i] - other.sums[i]) * (sums[i] - other.sums[i]);
  return std::sqrt(total);
}

}  // namespace weft::detail
