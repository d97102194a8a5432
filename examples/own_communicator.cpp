// Plugs in a communicator from outside the library: one that counts bytes, and leaves the moving to the built-in one.
// It works the same when ranks are threads, and under a launcher.

#include <weft/weft.h>

#include <atomic>
#include <numeric>

namespace {

class CountingCommunicator final : public weft::Communicator {
 public:
  CountingCommunicator(std::unique_ptr<Communicator> inner, std::atomic<int64_t>& bytes)
      : inner_(std::move(inner)), bytes_(bytes) {}

  int rank() const override { return inner_->rank(); }
  int size() const override { return inner_->size(); }

  Ticket start(const weft::Collective& collective) override {
    for (const weft::Transfer& transfer : collective.transfers) {
      bytes_ += std::reduce(transfer.counts.begin(), transfer.counts.end()) * weft::size_of(transfer.dtype);
    }
    return inner_->start(collective);
  }

  void wait(Ticket ticket, weft::Deadline deadline) override { inner_->wait(ticket, deadline); }
  void abandon() noexcept override { inner_->abandon(); }
  void close(weft::Deadline deadline) override { inner_->close(deadline); }

  // Each axis of the mesh gets its communicator from here, so those count too.
  std::unique_ptr<Communicator> split(int color, int key, weft::Deadline deadline) override {
    return std::make_unique<CountingCommunicator>(inner_->split(color, key, deadline), bytes_);
  }

 private:
  std::unique_ptr<Communicator> inner_;
  std::atomic<int64_t>& bytes_;
};

}  // namespace

int main() try {
  std::atomic<int64_t> bytes[4] = {};  // For each rank.
  const auto count_bytes = [&](std::unique_ptr<weft::Communicator> world, weft::Device& /*device*/) {
    std::atomic<int64_t>& own = bytes[world->rank()];
    return std::make_unique<CountingCommunicator>(std::move(world), own);
  };

  weft::launch({{"dp", 2}, {"tp", 2}}, {.communicator = count_bytes}, [&](const weft::DeviceMesh& mesh) {
    const weft::Tensor rows = weft::Tensor::zeros(mesh.device(), {50, 8}, weft::DType::f32);
    const weft::DTensor matrix = weft::DTensor::from_local(rows, mesh["dp"], {weft::Shard{0}}, weft::Shape{100, 8});
    const int64_t before = bytes[mesh.rank()];
    matrix.full_tensor();
    const int64_t gathered = bytes[mesh.rank()] - before;
    if (mesh.rank() == 0) fmt::print("Gathering a 100 x 8 matrix of f32 took collectives of {} bytes.\n", gathered);
    weft::check(gathered == 100 * 8 * 4, "that should have been 3200 bytes, not {}.", gathered);
  });
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
