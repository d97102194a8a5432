#include "weft/kernels/cpu/library_gemm.h"

namespace weft::cpu {

std::unique_ptr<LibraryGemm> make_library_gemm() { return nullptr; }

}  // namespace weft::cpu
