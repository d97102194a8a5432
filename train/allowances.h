#pragma once

#include <span>

#include "weft/train/trainer.h"

namespace weft {

/// Guesses, in bytes, at the memory that a rank takes beside its tensors. Only a run can measure it.
struct Allowances {
  DeviceKind device = DeviceKind::cpu;
  size_t process = 0;    ///< The process itself, or its CUDA context. It is taken before the rank starts.
  size_t workspace = 0;  ///< The scratch memory of kernels and libraries, which the first step takes.
  size_t nccl = 0;       ///< NCCL's buffers, which it allocates when each algorithm is first used.

  size_t total() const { return process + workspace + nccl; }
  /// Under the names that a plan shows.
  std::vector<Named<size_t>> parts() const;
};

namespace detail {

/// For a rank of the whole `mesh` that runs these programs. On CUDA, it supposes that each rank has a GPU of its own.
Allowances guess_allowances(const DeviceMesh& mesh, std::span<const Trainer::Segment> segments);

}  // namespace detail

}  // namespace weft
