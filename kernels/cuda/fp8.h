#pragma once

#include "weft/kernels/cuda/queue.h"
#include "weft/kernels/experts.h"

// Products in FP8. Every operand is E4M3, with a scale for each line along the depth. A scale is the least power of two
// that brings its line within E4M3's range. So scaling is exact, and how a value rounds hardly depends on its line.

namespace weft::detail::cuda {

void quantize(Queue queue, const UnaryOperands<>& args);
void dequantize(Queue queue, const UnaryOperands<>& args);

/// A GEMM with GemmOptions::quantized, in the one layout that tensor cores take for FP8: out (+) = a bᵀ + bias, times
/// the scales of a's row and of b's. `a` and `b` are called bf16, with two codes in each element.
struct Fp8Product {
  /// An operand that has to be transposed is padded to a multiple of this for each group, so that all start aligned.
  static constexpr int kDepthGrain = 64;

  GemmOperands<> args;
  float* a_scales;
  float* b_scales;
  formulas::Groups groups;         ///< Of the rows of the caller's `a`. An ordinary GEMM has one.
  formulas::Groups weight_groups;  ///< Of the rows of the caller's `b`, if that is a weight.
  GemmOptions options;             ///< The caller's.
};

/// Finds scratch memory for a GEMM, which is a grouped one if it has `offsets`. It launches nothing.
Fp8Product lay_out_fp8(Queue& queue, const GemmOperands<>& args, const View& offsets, GemmOptions options);
/// Fills that memory from the same arguments.
void round_operands(Queue queue, const GemmOperands<>& args, const View& offsets, const Fp8Product& product);
/// Our own kernel, which takes any sizes and any groups.
void fp8_gemm(Queue queue, const Fp8Product& product);

}  // namespace weft::detail::cuda
