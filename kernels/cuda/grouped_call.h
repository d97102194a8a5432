#pragma once

#include "weft/kernels/cuda/selector.h"

namespace weft::detail::cuda {

/// Kernels::grouped_gemm. Only our portable kernel runs it, and the selector checks that on each new shape.
void run_grouped_gemm(Selector& selector, Queue queue, const GroupedGemmOperands<>& args, GemmOptions options);

/// For a trial. Every row is live, and the groups grow from the first, which may be empty, to the last, which never is.
std::vector<int32_t> trial_offsets(int groups, int64_t rows);

/// Works out some rows of two of those groups by an independent path, and has the trial expect them.
void expect_groups(Queue queue, Trial& trial, const GroupedGemmOperands<>& args, const View& bias,
                   std::span<const int32_t> offsets, GemmOptions options, Trial::Tolerance tolerance);

}  // namespace weft::detail::cuda
