#include "weft/kernels/kernels.h"

#include "weft/kernels/cpu/cpu_kernels.h"
#include "weft/kernels/cpu/simd.h"
#include "weft/kernels/cuda/cuda_kernels.h"
#include "weft/runtime/error.h"

namespace weft {

std::unique_ptr<Kernels> make_kernels(Device& device, const KernelOptions& options) {
  if (device.kind() == DeviceKind::cuda) return make_cuda_kernels(device, options);
  check(options.threads >= 1, "a rank needs at least 1 thread, not {}.", options.threads);
  cpu::isa();  // Refuses a CPU that can't run the kernels, before any of their code does.
  return std::make_unique<cpu::CpuKernels>(device, options);
}

}  // namespace weft
