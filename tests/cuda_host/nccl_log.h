#pragma once

#include <algorithm>
#include <vector>

#include "tests/cuda_host/nccl_kernels.h"

namespace weft::cuda_host {

/// Keeps the NCCL groups that all ranks issue while it lives. Read it once they have finished.
struct NcclLog {
  struct Group {
    int gpu = 0;
    bool captured = false;  ///< Whether it went into a graph.
    std::vector<NcclCall> calls;

    ptrdiff_t count(NcclCall::Kind kind) const { return std::ranges::count(calls, kind, &NcclCall::kind); }
  };

  NcclLog();
  NcclLog(const NcclLog&) = delete;
  NcclLog& operator=(const NcclLog&) = delete;
  ~NcclLog();

  std::vector<Group> groups;
};

}  // namespace weft::cuda_host
