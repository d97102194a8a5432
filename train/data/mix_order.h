#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace weft::detail {

/// Says which of several data sets each sample of a mix comes from. After any number of samples, every set is less than
/// one sample away from its share. Checkpoints rely on the order never changing.
///
/// The order repeats after at most ten million samples, so shares are rounded to seven decimal places unless they are
/// simpler fractions.
class MixOrder {
 public:
  /// The weights are positive, and need not add up to 1. No share may be under a millionth.
  explicit MixOrder(const std::vector<double>& weights);

  /// The set that the next sample comes from.
  size_t next();
  /// Goes to where `position` samples have been taken.
  void seek(int64_t position);

  int64_t position() const { return position_; }
  /// How many of those samples came from each set.
  const std::vector<int64_t>& taken() const { return taken_; }

 private:
  int64_t period_ = 1;
  std::vector<int64_t> quotas_;  ///< Each set's samples in one period.
  int64_t position_ = 0;
  std::vector<int64_t> taken_;
};

}  // namespace weft::detail
