#pragma once

#include "weft/dtensor/call_site.h"

namespace weft {

/// The matrices of some SwiGLU experts, stacked. Each matrix lies as a Linear's weight does.
struct ExpertWeights {
  DTensor gate;                            ///< [experts, width, features]
  DTensor up;                              ///< [experts, width, features]
  DTensor down;                            ///< [experts, features, width]
  GemmDType gemm_dtype = GemmDType::none;  ///< What all their products are rounded to.
};

/// Runs each row of x, which is [tokens, features], through the experts that it chose, and adds up their results times
/// `weights`. The i32 `choices` and the `weights` are [tokens, k], and a negative choice is no expert. No token is ever
/// dropped, however uneven the choices are.
///
/// The experts may be split by expert and by width. On those axes the tokens are gathered and the results are
/// reduce-scattered, so the result is laid out as x is.
DTensor swiglu_experts(const OpArgument& x, const DTensor& choices, const DTensor& weights,
                       const ExpertWeights& experts);

}  // namespace weft
