#pragma once

#include <vector>

#include "weft/dtensor/emit.h"

namespace weft::detail {

template <class T>
struct ExpertMatrices {
  T gate, up, down;
};

/// One rank's work in `swiglu_experts`. The choices of its own experts are sorted by expert, and each becomes a row.
///
/// Only the device knows how many rows there are, and at worst every choice is one. Memory for that many would mostly
/// lie idle, so the rows are taken in pieces of a fixed size. The first pieces have room for somewhat more than an even
/// load, and keep their activations. The later ones are nearly always empty, and then cost almost nothing. They keep
/// no activations, and the backward pass computes those again.
class LocalExperts {
 public:
  /// Emits the sort. `is_split` says whether the experts are dealt out over several ranks, even if one has them all.
  LocalExperts(const DeviceMesh& mesh, const ExpertMatrices<Tensor>& matrices, ExpertShard shard, bool is_split,
               const Tensor& choices, const Tensor& weights, GemmDType gemm_dtype);

  /// Returns the sum over this rank's experts, for each row of x.
  Tensor emit_forward(const Tensor& x);
  /// Returns the gradients of x and of the choices' weights. Those of `grads` that are absent are not computed.
  std::vector<Tensor> emit_backward(const Tensor& x, const Tensor& grad_out, ExpertMatrices<Operand> grads) const;

 private:
  struct Piece {
    Range rows;
    double live_share = 0;  ///< Of its rows, under an even load.
    bool is_kept = false;
    Tensor gate_up;  ///< If it is kept.
  };

  Tensor buffer(const Piece& piece, int64_t cols) const;
  ExpertPiece place_of(const Piece& piece) const { return {piece.rows.begin, weights_.cols()}; }
  static KernelLabel label(const char* name, const Piece& piece);
  Tensor dispatch(const Piece& piece, const Tensor& tokens) const;
  void combine(const Piece& piece, const Tensor& rows, const Tensor& tokens) const;
  void multiply(const char* name, const Piece& piece, const Tensor& a, const Tensor& b, const Operand& out,
                GemmOptions options) const;
  /// The matrices as the GEMMs take them. Each pass rounds them to 8 bits anew, if it must.
  ExpertMatrices<Tensor> gemm_matrices() const;
  Tensor project(const Piece& piece, const Tensor& rows, const ExpertMatrices<Tensor>& matrices) const;
  Tensor gate_half(const Tensor& both) const { return both.columns({0, width_}); }
  Tensor up_half(const Tensor& both) const { return both.columns({width_, 2 * width_}); }

  DeviceMesh mesh_;
  ExpertMatrices<Tensor> matrices_;
  int64_t width_, features_;
  bool quantized_;
  Tensor weights_, offsets_, sources_, places_;  ///< As `Kernels::sort_by_expert` describes the last three.
  std::vector<Piece> pieces_;
};

}  // namespace weft::detail
