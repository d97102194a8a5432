#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <vector>

#include "weft/dtensor/dtensor.h"

namespace weft::testing {

using Floats = std::vector<float>;

/// SplitMix64: the same draws on every rank and with every standard library.
class Draws {
 public:
  explicit Draws(uint64_t seed) : state_(seed) {}

  /// From `low` to `high`, both included.
  int between(int low, int high) {
    uint64_t bits = state_ += 0x9e3779b97f4a7c15;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return low + static_cast<int>((bits >> 33) % (high - low + 1));
  }
  bool one_in(int n) { return between(1, n) == 1; }

  /// Small whole numbers, whose sums are exact in any order.
  Floats integers(int64_t count) {
    Floats values(count);
    for (float& value : values) value = static_cast<float>(between(-9, 9));
    return values;
  }

 private:
  uint64_t state_;
};

/// 0, 1, 2, ...
inline Floats counting(int64_t count) {
  Floats values(count);
  std::iota(values.begin(), values.end(), 0.0F);
  return values;
}

inline DTensor spread(const DeviceMesh& mesh, const Shape& shape, const Floats& values,
                      const std::vector<Placement>& placements, DType dtype = DType::f32) {
  return distribute_tensor(Tensor::from_values(mesh.device(), shape, values, dtype), mesh, placements);
}

inline Floats whole(const DTensor& tensor) { return tensor.full_tensor().values(); }

/// Whether no element is off by more than `tolerance` times the largest expected one, or times `floor`.
inline ::testing::AssertionResult close_to(const Floats& actual, const Floats& expected, double tolerance,
                                           double floor = 0) {
  if (actual.size() != expected.size())
    return ::testing::AssertionFailure() << actual.size() << " values, not " << expected.size();
  double scale = floor;
  for (const float value : expected) scale = std::max<double>(scale, std::abs(value));
  for (size_t i = 0; i < actual.size(); ++i) {
    if (std::abs(actual[i] - expected[i]) <= tolerance * scale) continue;
    return ::testing::AssertionFailure() << "element " << i << " is " << actual[i] << ", not " << expected[i]
                                         << "; the largest is " << scale;
  }
  return ::testing::AssertionSuccess();
}

}  // namespace weft::testing
