// The functions of cuBLASLt that weft calls.

#include <cublasLt.h>

#include "weft/runtime/cuda/lazy/library.h"

namespace {

const weft::detail::LazyLibrary& cublas() {
  static const weft::detail::LazyLibrary library("libcublasLt.so." + std::to_string(CUBLAS_VER_MAJOR));
  return library;
}

}  // namespace

WEFT_FORWARD(cublas, cublasLtCreate, 1)
WEFT_FORWARD(cublas, cublasLtDestroy, 1)
WEFT_FORWARD(cublas, cublasLtGetStatusString, 1)
WEFT_FORWARD(cublas, cublasLtMatmul, 16)
WEFT_FORWARD(cublas, cublasLtMatmulAlgoGetHeuristic, 10)
WEFT_FORWARD(cublas, cublasLtMatmulDescCreate, 3)
WEFT_FORWARD(cublas, cublasLtMatmulDescDestroy, 1)
WEFT_FORWARD(cublas, cublasLtMatmulDescSetAttribute, 4)
WEFT_FORWARD(cublas, cublasLtMatmulPreferenceCreate, 1)
WEFT_FORWARD(cublas, cublasLtMatmulPreferenceDestroy, 1)
WEFT_FORWARD(cublas, cublasLtMatmulPreferenceSetAttribute, 4)
WEFT_FORWARD(cublas, cublasLtMatrixLayoutCreate, 5)
WEFT_FORWARD(cublas, cublasLtMatrixLayoutDestroy, 1)
