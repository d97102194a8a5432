#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "weft/dtensor/call_site.h"
#include "weft/dtensor/signature.h"
#include "weft/runtime/custom_kernel.h"

namespace weft {

/// A user's own code for one instruction, given a View of each operand. Views may be empty and have any row stride.
/// It may be replayed many times, so it keeps no state and allocates no tensors. Either back end may be left out.
struct CustomKernel {
  std::function<void(std::span<const View>)> cpu;
  /// Only queues work on the stream, which may be capturing a graph.
  std::function<void(std::span<const View>, CUstream_st* stream)> cuda;
};

/// Emits `kernel`, as an op built on OpCall emits a built-in one.
void emit_custom(const DeviceMesh& mesh, const std::string& name, const CustomKernel& kernel,
                 const std::vector<Operand>& operands);

/// An op from a sharding rule and two kernels. These see this rank's parts of the tensors, as matrices of the last
/// dimension by the rest; the collectives around them follow from the signature. `check_op` tests all three.
struct CustomOp {
  std::string name;
  Signature signature;
  /// Gets the inputs, then the outputs to fill, which have the type of the first input that isn't i32.
  CustomKernel forward;
  /// Gets the inputs, the outputs' gradients, then the inputs' gradients to fill, each like its input (absent for i32).
  /// Without it, nothing flows back through the op.
  CustomKernel backward;

  std::vector<DTensor> operator()(const std::vector<DTensor>& inputs,
                                  std::source_location source = std::source_location::current()) const;
};

}  // namespace weft
