// The functions of cuDNN that weft or cuDNN's frontend calls.

#include <cudnn.h>

#include "weft/runtime/cuda/lazy/library.h"

namespace {

const weft::detail::LazyLibrary& cudnn() {
  static const weft::detail::LazyLibrary library("libcudnn.so.9");
  return library;
}

}  // namespace

WEFT_FORWARD(cudnn, cudnnBackendCreateDescriptor, 2)
WEFT_FORWARD(cudnn, cudnnBackendDestroyDescriptor, 1)
WEFT_FORWARD(cudnn, cudnnBackendExecute, 3)
WEFT_FORWARD(cudnn, cudnnBackendFinalize, 1)
WEFT_FORWARD(cudnn, cudnnBackendGetAttribute, 6)
WEFT_FORWARD(cudnn, cudnnBackendSetAttribute, 5)
WEFT_FORWARD(cudnn, cudnnCreate, 1)
WEFT_FORWARD(cudnn, cudnnCreateFilterDescriptor, 1)
WEFT_FORWARD(cudnn, cudnnDestroy, 1)
WEFT_FORWARD(cudnn, cudnnDestroyFilterDescriptor, 1)
WEFT_FORWARD(cudnn, cudnnGetErrorString, 1)
WEFT_FORWARD(cudnn, cudnnGetLastErrorString, 2)
WEFT_FORWARD(cudnn, cudnnGetStream, 2)
WEFT_FORWARD(cudnn, cudnnGetVersion, 0)
WEFT_FORWARD(cudnn, cudnnReorderFilterAndBias, 8)
WEFT_FORWARD(cudnn, cudnnSetFilterNdDescriptor, 5)
WEFT_FORWARD(cudnn, cudnnSetStream, 2)
