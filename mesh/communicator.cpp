#include "weft/mesh/communicator.h"

#include <algorithm>

#include "weft/mesh/collective_checks.h"
#include "weft/runtime/device.h"

namespace weft {

using namespace detail;

namespace {

class SoloCommunicator final : public Communicator {
 public:
  explicit SoloCommunicator(Device& device) : device_(device) {}

  int rank() const override { return 0; }
  int size() const override { return 1; }

  Ticket start(const Collective& collective) override {
    check_well_formed(collective, 0, 1);
    for (const auto& [input, output, dtype, counts] : collective.transfers) {
      if (output != input) device_.copy(output, input, counts[0] * size_of(dtype));
    }
    return 0;
  }

  void wait(Ticket /*ticket*/, Deadline /*deadline*/) override {}

  std::unique_ptr<Communicator> split(int /*color*/, int /*key*/, Deadline /*deadline*/) override {
    return make_solo_communicator(device_);
  }

 private:
  Device& device_;
};

}  // namespace

Deadline deadline_after(std::chrono::duration<double> timeout) {
  constexpr std::chrono::duration<double> kForever = std::chrono::years(100);
  return Deadline::clock::now() + std::chrono::duration_cast<Deadline::duration>(std::min(timeout, kForever));
}

std::unique_ptr<Communicator> make_solo_communicator(Device& device) {
  return std::make_unique<SoloCommunicator>(device);
}

}  // namespace weft
