#pragma once

#include <memory>
#include <string>
#include <vector>

#include "weft/mesh/device_mesh.h"
#include "weft/nn/module.h"

namespace weft {

/// What the ranks of a mesh did over some steps.
struct Timeline {
  static constexpr std::string_view kJsonStart = R"({"traceEvents":[)";

  /// In the Trace Event Format, which Perfetto opens. Each rank has a track for its compute stream, and others for the
  /// collectives that it has in flight, each from its start to the end of its wait.
  std::string json;
  /// Where a rank's compute stream spent its seconds, as a mean over the ranks, the longest first.
  std::vector<Named<double>> seconds;
};

/// Times each instruction that this rank runs from now on: by events on a GPU, and by the host's clock on a CPU.
/// It takes about 200 bytes for each, so it is for a few steps.
class Trace {
 public:
  explicit Trace(const DeviceMesh& mesh);

  /// Every rank calls this, once. Rank 0 gets the timeline of them all, and the others an empty one.
  Timeline finish();

 private:
  class Log;

  DeviceMesh mesh_;
  std::shared_ptr<Log> log_;
};

/// A short table of where the time went, for each of the `steps` that were traced.
std::string time_table(const Timeline& timeline, int64_t steps);

}  // namespace weft
