#pragma once

#include <vector>

#include "weft/dtensor/op.h"

namespace weft::detail {

/// Says that a projection of a LinearGroup has an adapter.
struct AdapterUse {
  size_t projection;
  float scale;
};

/// This rank's GEMMs for the LoRA adapters of a LinearGroup. They add to what the group's own GEMMs have written.
///
/// The A matrices are scaled into one tensor, so that x and its gradient are passed over once for all of them:
///
///     forward     h = x Aᵀ        y += h Bᵀ
///     backward    dh = dy B       dx += dh A       dB = dyᵀ h       dA = scale dhᵀ x
///
/// Each line is linear in x and in dy. So h may be a partial sum in a row parallel layer, and dh in a column parallel
/// one, and the layer's own reductions cover the adapters' terms too.
class LocalAdapters {
 public:
  /// Each adapter's A and B are inputs of `op`, in order from `first_input` on.
  LocalAdapters(const OpCall& op, const std::vector<AdapterUse>& uses, size_t first_input);

  size_t size() const { return adapters_.size(); }

  /// `x` and `outputs` hold only `rows`.
  void emit_forward(const Tensor& x, Rows rows, const std::vector<Tensor>& outputs) const;

  /// Memory for dh. It is null if there are no adapters.
  Tensor allocate_gradient() const;
  /// Fills `grad_h`, and adds to `grad_x` unless that is null. All hold the same rows.
  void emit_input_gradient(const std::vector<Tensor>& grads, const Tensor& grad_h, const Tensor& grad_x) const;
  void emit_parameter_gradients(OpBackward& back, const Tensor& x, const std::vector<Tensor>& grads,
                                const Tensor& grad_h) const;

 private:
  struct Adapter : AdapterUse {
    size_t input;  ///< The index of A among the op's inputs. B follows it.
    Range span;    ///< Its rows of the joined A, and its columns of h.
    Tensor b;
  };

  DeviceMesh mesh_;
  std::vector<Adapter> adapters_;
  Tensor a_;
  Tensor h_;
};

}  // namespace weft::detail
