#pragma once

#include <memory>

#include "weft/train/checkpoint/checkpoint.h"
#include "weft/train/checkpoint/state.h"

namespace weft::detail {

/// A rank's share of a checkpoint, as the bytes of a safetensors file in host memory. The memory is reused.
class Snapshot {
 public:
  /// The memory that taking `state` would add to what is already held, apart from a header.
  size_t extra_bytes(const StateDict& state) const;
  void take(const StateDict& state);
  std::span<const std::byte> bytes() const { return {memory_.get(), size_}; }

 private:
  void reserve(size_t bytes);

  std::shared_ptr<std::byte> memory_;
  size_t capacity_ = 0;
  size_t size_ = 0;
};

}  // namespace weft::detail
