#include "weft/dtensor/ops/local_experts.h"

#include <algorithm>

#include "weft/dtensor/quantized.h"
#include "weft/runtime/error.h"

namespace weft::detail {
namespace {

/// The rows that keep their activations, as a multiple of those that an even load gives a rank.
constexpr double kExpertHeadroom = 1.25;
/// This bounds the scratch memory of a long batch, and is still enough to fill a GPU.
constexpr int64_t kMostRowsInPiece = 1 << 17;

}  // namespace

LocalExperts::LocalExperts(const DeviceMesh& mesh, const ExpertMatrices<Tensor>& matrices, ExpertShard shard,
                           bool is_split, const Tensor& choices, const Tensor& weights, GemmDType gemm_dtype)
    : mesh_(mesh),
      matrices_{contiguous(mesh, matrices.gate), contiguous(mesh, matrices.up), contiguous(mesh, matrices.down)},
      width_(matrices.gate.shape()[1]),
      features_(matrices.gate.shape()[2]),
      quantized_(gemm_dtype != GemmDType::none),
      weights_(contiguous(mesh, weights)),
      offsets_(Tensor::empty(mesh.device(), {1, matrices.gate.shape()[0] + 1}, DType::i32)),
      sources_(Tensor::empty(mesh.device(), {choices.size(), 1}, DType::i32)),
      places_(Tensor::empty(mesh.device(), choices.shape(), DType::i32)) {
  check_gemm_dtype(gemm_dtype, mesh.device(), matrices.gate.dtype());
  const int64_t held = matrices.gate.shape()[0], most = held > 0 ? choices.size() : 0;
  check(most <= INT32_MAX, "swiglu_experts: a rank can't sort {} choices, which is over 2^31; use micro-batches.",
        most);
  emit_kernel(mesh, "experts.sort", &Kernels::sort_by_expert,
              {.choices = contiguous(mesh, choices),
               .offsets = write_to(offsets_),
               .sources = write_to(sources_),
               .places = write_to(places_)},
              shard);

  const double even = static_cast<double>(most * held) / static_cast<double>(shard.size);
  const int64_t kept =
      std::clamp<int64_t>(static_cast<int64_t>(kExpertHeadroom * even) + 1, 1, std::max<int64_t>(most, 1));
  const int64_t size = ceil_div(kept, ceil_div(kept, kMostRowsInPiece));
  // A rank with no rows has a piece too. It then reads the same tensors as the others, and so recomputes with them.
  for (int64_t first = 0; first == 0 || first < most; first += size) {
    const double share =
        (even - static_cast<double>(first)) / static_cast<double>(std::clamp<int64_t>(most - first, 1, size));
    pieces_.push_back({{first, std::min(first + size, most)}, std::clamp(share, 0.0, 1.0), first < kept});
  }
  // Likewise, if the other ranks may read the tokens again for a piece that they didn't keep, so must this one.
  if (is_split && pieces_.back().is_kept) pieces_.push_back({.rows = {most, most}});
}

Tensor LocalExperts::buffer(const Piece& piece, int64_t cols) const {
  return Tensor::empty(mesh_.device(), {piece.rows.size(), cols}, matrices_.gate.dtype());
}

KernelLabel LocalExperts::label(const char* name, const Piece& piece) {
  KernelLabel result(name);
  result.expected_share = piece.live_share;
  return result;
}

Tensor LocalExperts::dispatch(const Piece& piece, const Tensor& tokens) const {
  Tensor rows = buffer(piece, features_);
  emit_kernel(mesh_, label("experts.dispatch", piece), &Kernels::dispatch,
              {.x = tokens, .sources = sources_, .offsets = offsets_, .out = write_to(rows)}, place_of(piece));
  return rows;
}

void LocalExperts::combine(const Piece& piece, const Tensor& rows, const Tensor& tokens) const {
  emit_kernel(mesh_, label("experts.combine", piece), &Kernels::combine,
              {.rows = rows, .places = places_, .out = &piece == pieces_.data() ? write_to(tokens) : add_to(tokens)},
              place_of(piece));
}

void LocalExperts::multiply(const char* name, const Piece& piece, const Tensor& a, const Tensor& b, const Operand& out,
                            GemmOptions options) const {
  if (!out.tensor) return;
  KernelLabel product = gemm_label(name, piece.rows.size() * width_, features_);
  product.flops *= piece.live_share;
  product.expected_share = piece.live_share;
  product.quantized = options.quantized = quantized_;
  options.first_row = piece.rows.begin;
  emit_kernel(mesh_, product, &Kernels::grouped_gemm, {.a = a, .b = b, .offsets = offsets_, .out = out}, options);
}

ExpertMatrices<Tensor> LocalExperts::gemm_matrices() const {
  if (!quantized_) return matrices_;
  const std::vector<Tensor> rounded = quantized_weights(mesh_, {matrices_.gate, matrices_.up, matrices_.down});
  return {rounded[0], rounded[1], rounded[2]};
}

Tensor LocalExperts::project(const Piece& piece, const Tensor& rows, const ExpertMatrices<Tensor>& matrices) const {
  Tensor both = buffer(piece, 2 * width_);
  multiply("experts.linear", piece, rows, matrices.gate, write_to(gate_half(both)), {.transpose_b = true});
  multiply("experts.linear", piece, rows, matrices.up, write_to(up_half(both)), {.transpose_b = true});
  return both;
}

// A choice's weight is applied before the last product. Its gradient then needs no saved copy of that product.
Tensor LocalExperts::emit_forward(const Tensor& x) {
  const ExpertMatrices<Tensor> matrices = gemm_matrices();
  Tensor out = Tensor::empty(mesh_.device(), x.shape(), x.dtype());
  for (Piece& piece : pieces_) {
    const Tensor both = project(piece, dispatch(piece, x), matrices);
    if (piece.is_kept) piece.gate_up = both;
    const Tensor hidden = buffer(piece, width_), results = buffer(piece, features_);
    emit_kernel(mesh_, label("experts.swiglu", piece), &Kernels::expert_swiglu,
                {.gate = gate_half(both),
                 .up = up_half(both),
                 .weights = weights_,
                 .sources = sources_,
                 .offsets = offsets_,
                 .out = write_to(hidden)},
                place_of(piece));
    multiply("experts.linear", piece, hidden, matrices.down, write_to(results), {.transpose_b = true});
    combine(piece, results, out);
  }
  return out;
}

std::vector<Tensor> LocalExperts::emit_backward(const Tensor& x, const Tensor& grad_out,
                                                ExpertMatrices<Operand> grads) const {
  const ExpertMatrices<Tensor> matrices = gemm_matrices();
  const Tensor grad_x = Tensor::empty(mesh_.device(), x.shape(), x.dtype());
  const Tensor grad_weights = Tensor::empty(mesh_.device(), weights_.shape(), DType::f32);
  emit_map(mesh_, "zero", formulas::Fill{}, {write_to(grad_weights)});
  for (const Piece& piece : pieces_) {
    const Tensor both = piece.is_kept ? piece.gate_up : project(piece, dispatch(piece, x), matrices);
    const Tensor grad_results = dispatch(piece, grad_out);
    // This holds the gradient of the hidden rows, and then those rows themselves.
    const Tensor hidden = buffer(piece, width_), grad_both = buffer(piece, 2 * width_);
    multiply("experts.grad_input", piece, grad_results, matrices.down, write_to(hidden), {});
    emit_kernel(mesh_, label("experts.swiglu.backward", piece), &Kernels::expert_swiglu_backward,
                {.grad_out = hidden,
                 .gate = gate_half(both),
                 .up = up_half(both),
                 .weights = weights_,
                 .sources = sources_,
                 .offsets = offsets_,
                 .grad_gate = write_to(gate_half(grad_both)),
                 .grad_up = write_to(up_half(grad_both)),
                 .grad_weights = add_to(grad_weights),
                 .out = grads.down.tensor ? write_to(hidden) : Operand{}},
                place_of(piece));
    multiply("experts.grad_weight", piece, grad_results, hidden, grads.down, {.transpose_a = true});

    const Tensor grad_rows = buffer(piece, features_);
    multiply("experts.grad_input", piece, gate_half(grad_both), matrices.gate, write_to(grad_rows), {});
    multiply("experts.grad_input", piece, up_half(grad_both), matrices.up, add_to(grad_rows), {});
    combine(piece, grad_rows, grad_x);

    const Tensor rows = dispatch(piece, x);
    multiply("experts.grad_weight", piece, gate_half(grad_both), rows, grads.gate, {.transpose_a = true});
    multiply("experts.grad_weight", piece, up_half(grad_both), rows, grads.up, {.transpose_a = true});
    for (Operand* grad : {&grads.gate, &grads.up, &grads.down}) grad->access = Access::accumulate;
  }
  return {grad_x, grad_weights};
}

}  // namespace weft::detail
