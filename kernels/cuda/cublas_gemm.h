#pragma once

#include <cublasLt.h>

#include <array>
#include <map>
#include <string>

#include "weft/kernels/cuda/fp8.h"
#include "weft/runtime/cuda/handles.h"

namespace weft::detail::cuda {

/// Kernels::gemm on cuBLASLt. Each problem gets the first algorithm that the heuristic offers, never a timed choice,
/// so its bits repeat.
class CublasGemm {
 public:
  CublasGemm();

  /// Why cuBLASLt can't run this product, which is not empty; or an empty string if it can.
  std::string refusal(const GemmOperands<>& args, const View& residual, GemmOptions options);
  /// For a product that is not refused. The optional `residual`, which is like `out`, is added before rounding.
  /// Only in a graph does it skip the rows that are not live.
  void run(Queue queue, const GemmOperands<>& args, const View& residual, GemmOptions options);

  /// The same two for a product in FP8 that has one group.
  std::string refusal(const Fp8Product& product);
  void run(Queue queue, const Fp8Product& product);

 private:
  /// Those of the rows of `a` and `b`, if these hold FP8.
  struct Scales {
    const float* a;
    const float* b;
  };
  using Layout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;
  using Key = std::array<std::array<int64_t, 5>, 6>;

  struct Plan {
    Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> operation;
    Layout a, b, addend, out;
    cublasLtMatmulHeuristicResult_t choice{};
    std::string refusal;
  };

  void multiply(Queue queue, const GemmOperands<>& args, const View& residual, GemmOptions options, Scales scales = {});
  static Layout layout_of(const View& view, bool fp8 = false);
  static void set_scales(const Plan& plan, Scales scales);
  /// `addend` is what cuBLASLt calls C: the residual, or else the result's old contents.
  const Plan& plan_for(GemmOperands<> args, View addend, GemmOptions options, Scales scales = {});
  Plan make_plan(const GemmOperands<>& args, const View& addend, GemmOptions options, Scales scales) const;

  Owned<cublasLtHandle_t, cublasLtDestroy> handle_;
  std::map<Key, Plan> plans_;
};

}  // namespace weft::detail::cuda
