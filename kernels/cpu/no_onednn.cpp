#include "weft/kernels/cpu/library_gemm.h"

namespace weft::detail::cpu {

std::unique_ptr<LibraryGemm> make_library_gemm() { return nullptr; }

}  // namespace weft::detail::cpu
