#include "weft/kernels/cuda/hopper/hopper.h"

namespace weft::detail::cuda::hopper {

bool suits(const FusedGemm&) { return false; }
bool fills_gpu(const FusedGemm&) { return false; }
std::string refusal(const FusedGemm&) { return "this build of weft has no CUTLASS"; }
void run(Queue, const FusedGemm&, int*) {}

}  // namespace weft::detail::cuda::hopper
