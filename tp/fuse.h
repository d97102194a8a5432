#pragma once

#include "weft/kernels/kernels.h"
#include "weft/runtime/program.h"

namespace weft {

/// Makes one call of `kernels` out of each of these, as an edit of a program that changes no result:
///   column parallel   the GEMM for gate and up, and SwiGLU; the next layer's input gradient, and SwiGLU's backward;
///   row parallel      the GEMM and the residual.
/// It comes after overlap_collectives_with_gemms, and fuses with every piece of a GEMM that has been cut.
void fuse_kernels(Program& program, Kernels& kernels);

}  // namespace weft
