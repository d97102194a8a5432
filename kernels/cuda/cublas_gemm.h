#pragma once

#include <cublasLt.h>

#include <array>
#include <map>

#include "weft/kernels/cuda/queue.h"
#include "weft/kernels/kernels.h"
#include "weft/runtime/cuda/handles.h"

namespace weft::cuda {

/// Kernels::gemm on cuBLASLt. Each problem gets the first algorithm that the heuristic offers, never a timed choice,
/// so its bits repeat.
class CublasGemm {
 public:
  CublasGemm();

  /// Returns false, having queued nothing, for a problem that cuBLASLt has no kernel for.
  bool gemm(Queue queue, View a, View b, View bias, View out, GemmOptions options);

 private:
  using Layout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;
  using Key = std::array<std::array<int64_t, 5>, 5>;

  struct Plan {
    Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> operation;
    Layout a, b, out;
    cublasLtMatmulHeuristicResult_t choice{};
    bool found = false;
  };

  static Layout layout_of(const View& view);
  Plan make_plan(View a, View b, View bias, View out, GemmOptions options) const;

  Owned<cublasLtHandle_t, cublasLtDestroy> handle_;
  std::map<Key, Plan> plans_;
};

}  // namespace weft::cuda
