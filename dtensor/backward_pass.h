#pragma once

#include <map>

#include "weft/dtensor/dtensor.h"

// The parts of `backward`, for a caller that has to pause between the nodes of the tape.

namespace weft::detail {

/// Checks the roots of a backward pass and gives them their gradients. Returns their places on the tape.
std::vector<Edge> seed_gradients(const std::vector<BackwardRoot>& roots);

/// The nodes that a backward pass has reached and has yet to run.
class BackwardPass {
 public:
  explicit BackwardPass(Recorder& recorder) : recorder_(recorder) {}

  void add(const Edge& edge);
  /// The latest of them, or null if there are none.
  Node* next() const { return pending_.empty() ? nullptr : pending_.begin()->second.get(); }
  /// Runs that node, unless it has no gradient, and adds its inputs.
  void run_next();

 private:
  Recorder& recorder_;
  std::map<uint64_t, std::shared_ptr<Node>, std::greater<>> pending_;  ///< By serial number.
};

}  // namespace weft::detail
