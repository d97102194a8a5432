#pragma once

#include <optional>
#include <string>

#include "weft/runtime/host.h"
#include "weft/train/allowances.h"
#include "weft/train/optimizer.h"

// Checks that there is enough memory, before it is allocated. Every rank of the mesh takes part, and all get the same
// error.

namespace weft::detail {

/// A GPU or a host that has less memory free than its ranks are about to allocate.
struct MemoryShortfall {
  DeviceKind device = DeviceKind::cpu;
  int first_rank = 0;
  int ranks = 0;  ///< How many ranks use this memory.
  size_t needed = 0;
  size_t free = 0;
  bool is_limit = false;  ///< Whether `free` is what a limit leaves, rather than what the hardware has.
};

/// Every rank of the whole mesh calls this with the `bytes` that it is about to allocate, and all get the same answer:
/// the GPU or host that lacks the most memory, or nothing if there is room everywhere.
std::optional<MemoryShortfall> find_shortfall(const DeviceMesh& mesh, size_t bytes);
/// The same for host memory, whatever the ranks compute on.
std::optional<MemoryShortfall> find_host_shortfall(const DeviceMesh& mesh, size_t bytes);

/// The same for any `pools` that this rank's bytes count against, of which the first is the hardware's. Slurm, for one,
/// gives each task a control group of its own, and sets the limit on a group above them all.
std::optional<MemoryShortfall> find_shortfall(const DeviceMesh& mesh, DeviceKind kind, size_t bytes,
                                              const std::vector<MemoryPool>& pools);

/// "out of memory: `what` needs 9.00 GiB on the GPU of rank 3, and 7.50 GiB is free."
std::string describe(const MemoryShortfall& shortfall, std::string_view what);

/// Throws unless there is room for the optimizer's state, and for the parameters that have no memory yet.
void check_state_fits(const Module& model, const DeviceMesh& mesh, const UpdateRule& rule,
                      const OptimizerOptions& options, DType dtype);

/// Throws unless there is room for an arena of `bytes`, and for the allowances that the first step takes after it.
void check_arena_fits(const DeviceMesh& mesh, size_t bytes, const Allowances& allowances);

/// `find_shortfall` for `bytes` and those of the allowances that a rank has yet to take before its first step.
std::optional<MemoryShortfall> find_shortfall(const DeviceMesh& mesh, size_t bytes, const Allowances& allowances);

}  // namespace weft::detail
