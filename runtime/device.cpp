#include "weft/runtime/device.h"

#include <algorithm>

#include "weft/runtime/recorder.h"

namespace weft {

Device::Device() : recorder_(std::make_unique<Recorder>()) {}
Device::~Device() = default;

std::shared_ptr<std::byte> Device::allocate(size_t bytes) {
  bytes = round_up(std::max<size_t>(bytes, 1), kAlignment);
  auto* data = static_cast<std::byte*>(acquire(bytes));
  allocated_bytes_ += bytes;
  peak_bytes_ = std::max(peak_bytes_, allocated_bytes_);
  return {data, [device = shared_from_this(), bytes](std::byte* unused) {
            device->release(unused, bytes);
            device->allocated_bytes_ -= bytes;
          }};
}

}  // namespace weft
