#pragma once

#include <vector>

#include "weft/dtensor/call_site.h"

namespace weft {

/// LoRA's term, which makes a layer act as if `scale * b a` had been added to its weight.
struct LowRankTerm {
  DTensor a;  ///< [rank, in]
  DTensor b;  ///< [out, rank]
  float scale = 1;
};

struct LinearWeights {
  DTensor weight;       ///< [out, in]
  DTensor bias;         ///< [out], optional.
  LowRankTerm adapter;  ///< Optional. It adds no collective of activations, however the weight is sharded.
  /// What the weight's three products are rounded to. The adapter's stay in the compute type.
  GemmDType gemm_dtype = GemmDType::none;
};

/// What follows a linear layer. Where TrainerOptions::fuse and the layouts allow, the GEMM's own kernel does it.
struct LinearEpilogue {
  bool swiglu = false;  ///< There are two projections, gate and up, and the one result is swiglu(gate, up).
  DTensor residual;     ///< If it is not null, there is one projection, and this is added to it.
};

/// x weightᵀ + bias. A weight sharded on `out` makes it column parallel, and on `in` row parallel.
DTensor linear(const OpArgument& x, const DTensor& weight, const DTensor& bias = {});

/// Several projections of one input, such as Q, K and V. Those that are sharded alike are views of one tensor, and
/// take one GEMM in each direction where their weights lie side by side.
std::vector<DTensor> linear(const OpArgument& x, const std::vector<LinearWeights>& projections,
                            const LinearEpilogue& epilogue = {});

}  // namespace weft
