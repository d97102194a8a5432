#pragma once

#include <cuda_runtime_api.h>

#include <cstdlib>
#include <string>

namespace weft::cuda_host {

/// Whether the calling thread's GPU has the fault of this name. WEFT_HOST_FAULT plants one: "cublas" on every GPU, say,
/// or "cublas:1" on GPU 1 alone.
inline bool has_fault(const std::string& name) {
  const char* planted = std::getenv("WEFT_HOST_FAULT");
  int gpu = 0;
  cudaGetDevice(&gpu);
  return planted != nullptr && (planted == name || planted == name + ":" + std::to_string(gpu));
}

}  // namespace weft::cuda_host
