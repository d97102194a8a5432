#pragma once

#include <memory>

#include "weft/kernels/cpu/workers.h"
#include "weft/kernels/kernels.h"

namespace weft::detail::cpu {

/// GEMMs on oneDNN, for the CPUs whose matrix units (AMX) `multiply` can't use. On the vector units `multiply` is as
/// fast or faster. WEFT_CPU_GEMM=onednn or WEFT_CPU_GEMM=own in the environment overrides the choice.
class LibraryGemm {
 public:
  virtual ~LibraryGemm() = default;

  /// Kernels::gemm, or false if this one is better left to `multiply`.
  virtual bool run(Workers& workers, View a, View b, View bias, View out, GemmOptions options) = 0;
};

/// Null where the library is not chosen, and in a build without it.
std::unique_ptr<LibraryGemm> make_library_gemm();

}  // namespace weft::detail::cpu
