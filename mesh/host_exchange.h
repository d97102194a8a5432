#pragma once

#include <string>
#include <vector>

#include "weft/mesh/device_mesh.h"
#include "weft/runtime/tensor.h"

// Small exchanges between the ranks' host code, never part of a recording. Every rank of the mesh takes part.

namespace weft {

/// Gathers `words[r]` 32-bit words of host memory from each rank r. `own` is cut or padded to this rank's number.
/// `label` says what for, should the ranks disagree or time out.
std::string gather_words(const DeviceMesh& mesh, std::string own, const std::vector<int64_t>& words,
                         const std::string& label);

/// Each rank's `text`, in rank order.
std::vector<std::string> all_gather_text(const DeviceMesh& mesh, const std::string& text, const std::string& label);

/// A question that the ranks answer together, as often as they like and without allocating.
class Poll {
 public:
  Poll(const DeviceMesh& mesh, std::string label);

  /// Whether any rank said yes. No rank returns before all have called.
  bool any(bool yes);

 private:
  DeviceMesh mesh_;
  Tensor votes_;
  Collective sum_;
};

inline void barrier(const DeviceMesh& mesh, std::string label) { Poll(mesh, std::move(label)).any(false); }

}  // namespace weft
