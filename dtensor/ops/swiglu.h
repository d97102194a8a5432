#pragma once

#include "weft/dtensor/dtensor.h"

namespace weft::detail {

/// The op `swiglu`. If `computed` is not null, it already holds this rank's part of the result, because the GEMM that
/// made gate and up had SwiGLU as its epilogue.
DTensor finish_swiglu(const DTensor& gate, const DTensor& up, const Tensor& computed);

}  // namespace weft::detail
