#include "weft/analysis/dry_mesh.h"

#include <cstring>
#include <optional>

#include "weft/runtime/error.h"

namespace weft {
namespace {

class DryDevice final : public Device {
 public:
  explicit DryDevice(DeviceKind kind) : kind_(kind) {}

  DeviceKind kind() const override { return kind_; }
  size_t free_bytes() override { return SIZE_MAX; }
  std::string memory_name() const override { return {}; }

  void upload(void* /*destination*/, const void* /*source*/, size_t /*bytes*/) override {}
  void download(void* destination, const void* /*source*/, size_t bytes) override {
    if (bytes > 0) std::memset(destination, 0, bytes);
  }
  void copy(void* /*destination*/, const void* /*source*/, size_t /*bytes*/) override {}
  void fill(void* /*destination*/, std::byte /*value*/, size_t /*bytes*/) override {}
  void synchronize() override {}
  void execute(const Instruction& /*instruction*/, std::span<const View> /*views*/) override {}
  std::function<void()> make_replay(std::function<void()> /*queue_work*/) override {
    return [] {};
  }

 private:
  void* acquire(size_t /*bytes*/) override {
    return reinterpret_cast<void*>(kAlignment);  // NOLINT(performance-no-int-to-ptr): not null, and never mapped.
  }
  void release(void* /*data*/, size_t /*bytes*/) noexcept override {}

  DeviceKind kind_;
};

class DryCommunicator final : public Communicator {
 public:
  DryCommunicator(int rank, std::optional<int> size, Platform platform)
      : rank_(rank), size_(size), platform_(platform) {}

  int rank() const override { return rank_; }
  int size() const override {
    check(size_.has_value(), "in a plan, a split communicator has no peers to count; ask its mesh for the size.");
    return *size_;
  }

  bool runs_beside_compute() const override { return platform_.overlaps; }
  bool suits_async_tp() const override { return platform_.overlaps && platform_.device != DeviceKind::cuda; }
  Ticket start(const Collective& /*collective*/) override { return 0; }
  void wait(Ticket /*ticket*/, Deadline /*deadline*/) override {}
  std::unique_ptr<Communicator> split(int /*color*/, int key, Deadline /*deadline*/) override {
    return std::make_unique<DryCommunicator>(key, std::nullopt, platform_);
  }

 private:
  int rank_;
  std::optional<int> size_;
  Platform platform_;
};

}  // namespace

DeviceMesh detail::make_dry_mesh(const MeshShape& shape, int rank, Platform platform) {
  const int ranks = rank_count(shape);
  check(rank >= 0 && rank < ranks, R"(mesh "{}" has the ranks 0 to {}, and no rank {}.)", to_string(shape), ranks - 1,
        rank);
  // Instructions refer to kernels as they are recorded, but never get to call them.
  const std::shared_ptr<Device> host = make_cpu_device();
  const auto keep_host = [host](Kernels* kernels) { std::default_delete<Kernels>()(kernels); };
  const std::shared_ptr<Kernels> kernels(make_kernels(*host, {.threads = 1}).release(), keep_host);
  return {shape,
          {.device = std::make_shared<DryDevice>(platform.device),
           .kernels = kernels,
           .world = std::make_unique<DryCommunicator>(rank, ranks, platform)}};
}

}  // namespace weft
