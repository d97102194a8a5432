#pragma once

#include <string>
#include <vector>

#include "weft/mesh/device_mesh.h"
#include "weft/runtime/program.h"

// Checks, before a step runs, that its ranks' programs fit together. A Trainer and a plan make the same check.

namespace weft::detail {

/// The collectives, sends and receives of one rank's step, in the order that it starts them.
class CommunicationLog {
 public:
  /// Appends a program that the step runs `repeats` times.
  void add(const Program& program, std::string_view name, int64_t repeats);

  /// The log as bytes that can be sent to another rank.
  const std::string& bytes() const { return bytes_; }

 private:
  std::string bytes_;
};

/// Returns why the ranks of `mesh` can't run their step together, or nothing if they can. Rank r has the log whose
/// bytes are logs[log_of[r]]. Three things must hold:
///
/// - All the ranks of a group start the same collectives.
/// - Each send meets a receive for the same contents.
/// - No ranks wait for each other in a circle, even if every collective blocks and every send waits for its receive.
///   That catches ranks which take two axes in different orders, which NCCL doesn't allow.
std::string find_disagreement(const MeshShape& mesh, const std::vector<std::string>& logs,
                              const std::vector<size_t>& log_of);

/// Every rank of the whole mesh calls this with its own log, and all throw the same error if the logs don't fit.
void check_step_agreement(const DeviceMesh& mesh, const CommunicationLog& log);

}  // namespace weft::detail
