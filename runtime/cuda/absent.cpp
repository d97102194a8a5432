#include "weft/runtime/custom_kernel.h"
#include "weft/runtime/device.h"
#include "weft/runtime/error.h"

namespace weft {

int gpu_count() { return 0; }

std::shared_ptr<Device> make_cuda_device(int /*index*/) {
  fail("no GPU: weft was built without CUDA. Use --device cpu, or see `weft --version` for what the build needs.");
}

CUstream_st* compute_stream(Device& /*device*/) { fail("a CPU device has no CUDA stream."); }

}  // namespace weft
