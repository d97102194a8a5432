#include "weft/runtime/device.h"

#include <algorithm>
#include <chrono>

#include "weft/runtime/host.h"
#include "weft/runtime/recorder.h"
#include "weft/runtime/scope_exit.h"
#include "weft/runtime/stopwatch.h"

namespace weft {

using namespace detail;

namespace {

class HostStopwatch final : public Stopwatch {
  using Clock = std::chrono::steady_clock;

  void mark() override {
    if (seconds_.empty()) first_ = Clock::now();
    seconds_.push_back(std::chrono::duration<double>(Clock::now() - first_).count());
  }
  std::vector<double> read() override { return seconds_; }

  Clock::time_point first_;
  std::vector<double> seconds_;
};

}  // namespace

Device::Device() : recorder_(std::make_unique<Recorder>(*this)) {}
Device::~Device() = default;

std::shared_ptr<std::byte> Device::allocate(size_t bytes) {
  bytes = footprint(bytes);
  auto* data = static_cast<std::byte*>(acquire(bytes));
  allocated_bytes_ += bytes;
  peak_bytes_ = std::max(peak_bytes_, allocated_bytes_);
  return {data, [device = shared_from_this(), bytes](std::byte* unused) {
            device->release(unused, bytes);
            device->allocated_bytes_ -= bytes;
          }};
}

void Device::execute(const Instruction& instruction, std::span<const View> views) {
  size_t begun = 0;
  const ScopeExit end([&] {
    while (begun > 0) {
      if (const auto observer = observers_[--begun].lock()) observer->end(instruction);
    }
  });
  for (; begun < observers_.size(); ++begun) {
    if (const auto observer = observers_[begun].lock()) observer->begin(instruction);
  }
  instruction.execute(views);
}

std::string Device::memory_name() const { return host_memory_name(); }
std::unique_ptr<Stopwatch> Device::make_stopwatch() { return std::make_unique<HostStopwatch>(); }

void Device::observe(std::weak_ptr<InstructionObserver> observer) {
  std::erase_if(observers_, [](const auto& old) { return old.expired(); });
  observers_.push_back(std::move(observer));
}

}  // namespace weft
