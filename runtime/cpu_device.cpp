#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>

#include "weft/runtime/device.h"
#include "weft/runtime/dtype.h"
#include "weft/runtime/error.h"
#include "weft/runtime/host.h"

namespace weft {

using namespace detail;

namespace {

class CpuDevice final : public Device {
 public:
  DeviceKind kind() const override { return DeviceKind::cpu; }
  size_t free_bytes() override { return available_memory(); }

  void upload(void* destination, const void* source, size_t bytes) override { copy(destination, source, bytes); }
  void download(void* destination, const void* source, size_t bytes) override { copy(destination, source, bytes); }
  void copy(void* destination, const void* source, size_t bytes) override {
    std::copy_n(static_cast<const std::byte*>(source), bytes, static_cast<std::byte*>(destination));
  }
  void fill(void* destination, std::byte value, size_t bytes) override {
    std::fill_n(static_cast<std::byte*>(destination), bytes, value);
  }
  void synchronize() override {}

 private:
  static constexpr size_t kHugePage = size_t{2} << 20;

  void* acquire(size_t bytes) override {
    const bool huge = bytes >= kHugePage;
    void* data = nullptr;
    if (posix_memalign(&data, huge ? kHugePage : kAlignment, bytes) != 0) {
      fail("out of memory: the system refused {} MiB on top of this rank's {} MiB.", bytes >> 20,
           allocated_bytes() >> 20);
    }
    if (huge) madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
    return data;
  }
  void release(void* data, size_t /*bytes*/) noexcept override { std::free(data); }
};

}  // namespace

std::shared_ptr<Device> make_cpu_device() { return std::make_shared<CpuDevice>(); }

}  // namespace weft
