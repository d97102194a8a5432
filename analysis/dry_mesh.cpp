#include "weft/analysis/dry_mesh.h"

#include <cstring>
#include <optional>

#include "weft/kernels/kernels.h"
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

class DryKernels final : public Kernels {
 public:
  explicit DryKernels(bool fuses) : fuses_(fuses) {}

  bool wants_fusion() const override { return fuses_; }

  void map(const Formula&, std::span<const View>) override {}
  void sum(View, View, SumOptions) override {}
  void gemm(View, View, View, View, GemmOptions) override {}
  void layer_norm(View, View, View, View, View, View, View, View, NormOptions) override {}
  void layer_norm_backward(View, View, View, View, View, View, View) override {}
  void rope(View, View, View, RopeOptions) override {}
  void attention(View, View, View, View, View, View, AttentionOptions) override {}
  void attention_backward(View, View, View, View, View, View, View, View, View, View, AttentionOptions) override {}
  void embedding(View, View, View, VocabularyShard) override {}
  void embedding_backward(View, View, View, VocabularyShard) override {}
  void logit_statistics(View, View, View, VocabularyShard) override {}
  void cross_entropy(View, View, View, View, View, View, VocabularyShard) override {}
  void random_normal(View, RandomOptions) override {}
  void gather(View, View, Strides) override {}
  void dropout(View, View, View, View, DropoutOptions) override {}

 private:
  bool fuses_;
};

class DryCommunicator final : public Communicator {
 public:
  DryCommunicator(int rank, std::optional<int> size, bool overlaps) : rank_(rank), size_(size), overlaps_(overlaps) {}

  int rank() const override { return rank_; }
  int size() const override {
    check(size_.has_value(), "in a plan, a split communicator has no peers to count; ask its mesh for the size.");
    return *size_;
  }

  bool runs_beside_compute() const override { return overlaps_; }
  Ticket start(const Collective& /*collective*/) override { return 0; }
  void wait(Ticket /*ticket*/, Deadline /*deadline*/) override {}
  std::unique_ptr<Communicator> split(int /*color*/, int key, Deadline /*deadline*/) override {
    return std::make_unique<DryCommunicator>(key, std::nullopt, overlaps_);
  }

 private:
  int rank_;
  std::optional<int> size_;
  bool overlaps_;
};

}  // namespace

Platform Platform::of(const DeviceMesh& mesh) {
  return {mesh.device().kind(), mesh.root().communicator().runs_beside_compute(), mesh.kernels().wants_fusion()};
}

DeviceMesh make_dry_mesh(const MeshShape& shape, int rank, Platform platform) {
  const int ranks = rank_count(shape);
  check(rank >= 0 && rank < ranks, R"(mesh "{}" has the ranks 0 to {}, and no rank {}.)", to_string(shape), ranks - 1,
        rank);
  return {shape,
          {.device = std::make_shared<DryDevice>(platform.device),
           .kernels = std::make_shared<DryKernels>(platform.fuses),
           .world = std::make_unique<DryCommunicator>(rank, ranks, platform.overlaps)}};
}

}  // namespace weft
