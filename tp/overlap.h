#pragma once

#include "weft/runtime/program.h"

namespace weft {

enum class AsyncTp {
  automatic,  ///< Where it suits the communicator, and the pieces are tall enough for efficient GEMMs.
  always,
  never,
};

/// Asynchronous tensor parallelism, as an edit of a program. An all-gather of rows and the GEMMs that read it become
/// one exchange and one GEMM for each rank's piece, this rank's first. GEMMs and the reduce-scatter of their result
/// become the same, this rank's piece last, and then a sum in fp32. Each exchange runs behind another piece's GEMM.
void overlap_collectives_with_gemms(Program& program, AsyncTp when);

}  // namespace weft
