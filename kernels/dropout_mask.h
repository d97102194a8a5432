#pragma once

#include "weft/kernels/random.h"

namespace weft::formulas {

/// Walks along a row of a dropout mask. One Philox block serves eight neighbouring elements of a sample.
class DropoutMask {
 public:
  WEFT_HOST_DEVICE DropoutMask(const DropoutOptions& options, const View& counter, const View& samples, int64_t row,
                               int64_t col)
      : key_(static_cast<uint64_t>(counter.row<float>(0)[1]) << 32 | static_cast<uint64_t>(counter.row<float>(0)[0])),
        site_(options.site),
        sample_size_(options.sample_size),
        threshold_(static_cast<uint32_t>(options.probability * 0x1p16F + 0.5F)),
        scale_(options.probability < 1 ? 1.0F / (1.0F - options.probability) : 0.0F) {
    const int64_t index = options.whole.row_start(row) + col;
    sample_ = samples.row<float>(0) + index / sample_size_;
    position_ = index % sample_size_;
  }

  /// What the next element is multiplied by.
  WEFT_HOST_DEVICE float next() {
    if (position_ == sample_size_) {
      ++sample_;
      position_ = 0;
    }
    const int64_t lane = position_ % 8;
    if (lane == 0 || !drawn_) {
      const RandomBits bits = philox(key_, site_ + static_cast<uint32_t>(*sample_), position_ / 8);
      low_ = uint64_t{bits.word[1]} << 32 | bits.word[0];
      high_ = uint64_t{bits.word[3]} << 32 | bits.word[2];
      drawn_ = true;
    }
    ++position_;
    return scale_ * static_cast<float>(((lane < 4 ? low_ : high_) >> (lane % 4 * 16) & 0xffff) >= threshold_);
  }

 private:
  uint64_t key_;
  uint64_t site_;
  uint64_t sample_size_;
  uint32_t threshold_;
  float scale_;
  const float* sample_;
  uint64_t position_;
  uint64_t low_ = 0;
  uint64_t high_ = 0;
  bool drawn_ = false;
};

}  // namespace weft::formulas
