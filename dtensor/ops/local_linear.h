#pragma once

#include <functional>
#include <vector>

#include "weft/dtensor/op.h"
#include "weft/dtensor/ops/linear.h"
#include "weft/dtensor/ops/local_adapters.h"

// The parts of the op `linear`. The column and row parallel layers of tp/ are built from the same ones.

namespace weft::detail {

/// Projections that need their input in the same layout, and so are one op.
struct LinearGroup {
  Sharding sharding;
  /// x, then each projection's weight and bias, then each adapter's A and B, and last any absorbed residual.
  std::vector<DTensor> inputs;
  std::vector<AdapterUse> adapters;
  GemmDType gemm_dtype = GemmDType::none;
  LinearEpilogue epilogue;  ///< What the op may do in its GEMM.
  bool residual_absorbed = false;
  Tensor activation;  ///< Set by an op that has computed the epilogue's SwiGLU.
};

/// Sorts the projections into groups, and calls `run` for the outputs of each. Then does what is left of the epilogue.
std::vector<DTensor> run_linear_groups(const DTensor& x, const std::vector<LinearWeights>& projections,
                                       const LinearEpilogue& epilogue,
                                       const std::function<std::vector<DTensor>(LinearGroup&)>& run);

/// The ordinary op, which communicates before and after its GEMMs as its signature asks.
std::vector<DTensor> run_whole_linear(LinearGroup& group);

/// A LinearGroup's weights as its GEMMs take them.
struct GemmWeights {
  std::vector<Tensor> each;
  Tensor all;  ///< Null unless they lie side by side.
};

/// What the GEMMs of a LinearGroup's backward pass share.
struct LinearGradients {
  /// An output that nothing used has a null one, and its weights then get no gradient, as if it had not been made.
  std::vector<Tensor> outputs;
  Tensor low_rank;  ///< That of the adapters' x Aᵀ, which is filled on the way to x's. Null without adapters.
  GemmWeights weights;
};

/// This rank's GEMMs for a LinearGroup, on all of its rows or on some of them. Tensors that lie side by side in memory
/// share one GEMM.
class LocalLinear {
 public:
  LocalLinear(const OpCall& op, const LinearGroup& group);

  const Tensor& x() const { return x_; }

  /// The weights for `emit_forward`. Rounding them to 8 bits costs less than keeping them so, so each pass does it
  /// anew.
  GemmWeights gemm_weights() const;

  /// Makes the op's outputs, and in due course their gradients, neighbouring columns of one tensor. Also makes
  /// `group.activation`, if SwiGLU can be the GEMM's epilogue.
  void allocate_outputs(OpCall& op, LinearGroup& group) const;

  /// Computes `rows` of the result into `outputs`, which hold only those rows, as `residual` and `activation` do.
  void emit_forward(const GemmWeights& weights, Rows rows, const std::vector<Tensor>& outputs,
                    const Tensor& residual = {}, const Tensor& activation = {}) const;

  LinearGradients output_gradients(OpBackward& back) const;
  /// The same for a caller that gathers the outputs' gradients itself.
  LinearGradients gradients_from(std::vector<Tensor> outputs) const;
  /// Computes `rows` of x's gradient into `out`, which holds only those rows and may be absent.
  void emit_input_gradient(const LinearGradients& all, Rows rows, Operand out) const;
  /// Returns a function that computes rows of x's gradient, and gives them to the op that made x.
  std::function<void(Rows)> input_gradient(OpBackward& back, const LinearGradients& grads) const;
  /// Call it after one of those two has seen every row, even where x needs no gradient.
  void emit_parameter_gradients(OpBackward& back, const LinearGradients& all) const;

  /// The index of an absorbed residual among the op's inputs.
  size_t residual_input() const { return 1 + 2 * (weights_.size() + adapters_.size()); }

 private:
  /// Whether one GEMM makes all the outputs.
  bool is_joint(const Tensor& all_weights, const std::vector<Tensor>& outputs) const;

  DeviceMesh mesh_;
  Tensor x_;
  std::vector<Tensor> weights_, biases_;
  Tensor all_biases_;  ///< Null unless they lie side by side.
  bool quantized_;
  LocalAdapters adapters_;
};

std::vector<Tensor> rows_of(std::vector<Tensor> tensors, Rows rows);

}  // namespace weft::detail
