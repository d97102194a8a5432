#pragma once

#include "weft/kernels/random.h"

namespace weft::formulas {

/// Each element of a sample takes 16 bits of a Philox block, so one block serves eight neighbours, low bits first.
class DropoutMask {
 public:
  static constexpr int64_t kBlock = 8;

  WEFT_HOST_DEVICE DropoutMask(const DropoutOptions& options, const View& counter)
      : key_(static_cast<uint64_t>(counter.row<float>(0)[1]) << 32 | static_cast<uint64_t>(counter.row<float>(0)[0])),
        site_(options.site),
        threshold_(static_cast<int32_t>(rintf(options.probability * 0x1p16F))),
        scale_(options.probability < 1 ? 1.0F / (1.0F - options.probability) : 0.0F) {}

  WEFT_HOST_DEVICE RandomBits bits(float sample_number, int64_t block) const {
    return philox(key_, site_ + static_cast<int32_t>(sample_number), block);
  }

  /// What an element with these bits is multiplied by.
  WEFT_HOST_DEVICE float factor(uint16_t bits) const { return bits >= threshold_ ? scale_ : 0.0F; }

 private:
  uint64_t key_;
  uint64_t site_;
  int32_t threshold_;
  float scale_;
};

}  // namespace weft::formulas
