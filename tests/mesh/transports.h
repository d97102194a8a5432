#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <optional>

#include "tests/support/emulated_gpus.h"
#include "weft/launch/launch.h"

namespace weft::testing {

using Seconds = std::chrono::duration<double>;
using RankBody = std::function<void(DeviceMesh)>;

/// A way for ranks to communicate. To hold a new one to the contract, instantiate Communicators with it.
struct Transport {
  const char* name;
  /// Calls `body` for each rank on a thread of this process, and rethrows the error that ended them.
  void (*run)(const MeshShape& shape, Seconds timeout, const RankBody& body);
  int gpus = 0;              ///< How many it needs, real or emulated.
  bool sums_in_fp32 = true;  ///< In rank order, rounding once.
  bool starts_alone = true;  ///< Whether a start returns before the peers have started.

  friend void PrintTo(const Transport& transport, std::ostream* out) { *out << transport.name; }
};

/// The conformance suite.
class Communicators : public ::testing::TestWithParam<Transport> {
 protected:
  void SetUp() override {
    gpus_.emplace(GetParam().gpus);
    if (GetParam().gpus > 0 && gpu_count() < GetParam().gpus) GTEST_SKIP() << "too few GPUs";
  }

  static void run(const MeshShape& shape, const RankBody& body, Seconds timeout = Seconds(120)) {
    GetParam().run(shape, timeout, body);
  }
  static void run(int size, const RankBody& body, Seconds timeout = Seconds(120)) {
    run({{"dp", size}}, body, timeout);
  }

 private:
  std::optional<EmulatedGpus> gpus_;
};

}  // namespace weft::testing
