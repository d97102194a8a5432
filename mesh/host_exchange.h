#pragma once

#include <cstring>
#include <functional>
#include <string>
#include <type_traits>
#include <vector>

#include "weft/mesh/device_mesh.h"
#include "weft/runtime/tensor.h"

// Small exchanges between the ranks' host code, never part of a recording. Every rank of the mesh takes part,
// unless a function says otherwise. A `label` says what the exchange is for, should the ranks disagree or time out.

namespace weft::detail {

/// Returns each rank's `own` bytes, in rank order. All ranks already know the `sizes` of them all.
std::vector<std::string> all_gather_bytes(const DeviceMesh& mesh, std::string_view own,
                                          const std::vector<size_t>& sizes, const std::string& label);

/// Returns each rank's `own` value, in rank order.
template <class Value>
  requires std::is_trivially_copyable_v<Value>
std::vector<Value> all_gather_values(const DeviceMesh& mesh, const Value& own, const std::string& label) {
  const std::vector<std::string> all = all_gather_bytes(mesh, {reinterpret_cast<const char*>(&own), sizeof own},
                                                        std::vector<size_t>(mesh.size(), sizeof own), label);
  std::vector<Value> values(all.size());
  for (size_t rank = 0; rank < all.size(); ++rank) std::memcpy(&values[rank], all[rank].data(), sizeof own);
  return values;
}

/// Returns each rank's `text`, of any length, in rank order.
std::vector<std::string> all_gather_text(const DeviceMesh& mesh, const std::string& text, const std::string& label);

/// On rank 0 alone, calls `take` with each rank's `bytes` in rank order. It holds only one rank's at a time.
void gather_bytes(const DeviceMesh& mesh, const std::string& bytes,
                  const std::function<void(const std::string&)>& take);

/// Copies the `elements` of rank `holder` into the `elements` of rank 0. Only those two ranks call this.
void send_to_first_rank(const DeviceMesh& mesh, int holder, const Tensor& elements);

/// A yes-or-no question that the ranks answer together, as often as they like and without allocating.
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

}  // namespace weft::detail
