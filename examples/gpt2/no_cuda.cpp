#include <weft/runtime/error.h>

#include "soft_cap.h"

void gpt2::soft_cap_on_cuda(weft::View /*x*/, weft::View /*grad*/, weft::View /*out*/, CUstream_st* /*stream*/) {
  weft::fail("soft_cap was built without CUDA.");
}
