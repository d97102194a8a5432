#include "weft/train/newton_schulz.h"

#include <algorithm>

#include "weft/dtensor/emit.h"

// A step is X <- (a I + b S + c S²) X, where S = X Xᵀ. A tall matrix takes the transpose of that step, with S = Xᵀ X,
// so S always has the size of the shorter side. S and S² are symmetric, which saves nearly half of their products.

namespace weft::detail {
namespace {

/// Keller Jordan's coefficients, which PyTorch uses too. They raise small singular values fast, and leave each between
/// about 0.7 and 1.2.
constexpr formulas::MatrixQuadratic kMuonCoefficients{3.4445F, -4.7750F, 2.0315F};

/// Narrower strips skip more of the upper triangle, but each must still be a product that keeps the device busy.
int64_t strip_width(const Device& device, int64_t side) {
  constexpr int64_t kMostStrips = 8, kGrain = 64;
  const int64_t least = device.kind() == DeviceKind::cuda ? 2048 : 64;
  return round_up(ceil_div(side, std::clamp<int64_t>(side / least, 1, kMostStrips)), kGrain);
}

/// Fills a symmetric matrix. `fill(rows, cols, block)` computes each strip from the diagonal down.
template <class Fill>
void fill_symmetric(const DeviceMesh& mesh, const Tensor& matrix, int64_t strip, const Fill& fill) {
  const int64_t side = matrix.rows();
  for (int64_t first = 0; first < side; first += strip) {
    const Range rows{first, side}, cols{first, std::min(first + strip, side)}, below{cols.end, side};
    fill(rows, cols, matrix.slice(rows).columns(cols));
    if (below.size() == 0) return;
    emit_kernel(mesh, "muon.mirror", &Kernels::gather,
                {.in = matrix.slice(below).columns(cols), .out = write_to(matrix.slice(cols).columns(below))},
                Strides{.col_stride = side, .dims = 1, .extent = {cols.size()}, .stride = {1}});
  }
}

void divide_by_norm(const DeviceMesh& mesh, const Tensor& x, float epsilon) {
  const Tensor norm = Tensor::empty(mesh.device(), {}, DType::f32);
  emit_sum(mesh, x, write_to(norm), {.squares = true});
  emit_map(mesh, "sqrt", formulas::Function{formulas::Function::Kind::sqrt}, {norm, write_to(norm)});
  emit_map(mesh, "clamp", formulas::Clamp{epsilon}, {norm, write_to(norm)});
  emit_map(mesh, "muon.normalize", formulas::Divide{}, {x, norm, write_to(x)});
}

}  // namespace

Tensor orthogonalize(const DeviceMesh& mesh, Tensor x, const NewtonSchulzOptions& options) {
  Device& device = mesh.device();
  const bool tall = x.rows() > x.cols();
  const int64_t side = std::min(x.rows(), x.cols());
  const int64_t strip = options.strip > 0 ? options.strip : strip_width(device, side);
  const auto lines = [&](Range range) { return tall ? x.columns(range) : x.slice(range); };
  const Tensor indices = Tensor::empty(device, {side}, DType::f32);
  emit_kernel(mesh, "arange", &Kernels::arange, {.out = write_to(indices)}, ArangeOptions{});

  divide_by_norm(mesh, x, options.epsilon);
  for (int step = 0; step < options.steps; ++step) {
    const Tensor gram = Tensor::empty(device, {side, side}, x.dtype());
    fill_symmetric(mesh, gram, strip, [&](Range rows, Range cols, const Tensor& block) {
      emit_gemm(mesh, "muon.gram", lines(rows), lines(cols), {}, write_to(block),
                {.transpose_a = tall, .transpose_b = !tall});
    });
    // The polynomial's terms nearly cancel, so it is rounded only once they have been added up.
    const Tensor factor = Tensor::empty(device, {side, side}, x.dtype());
    fill_symmetric(mesh, factor, strip, [&](Range rows, Range cols, const Tensor& block) {
      const Tensor square = Tensor::empty(device, block.shape(), DType::f32);
      emit_gemm(mesh, "muon.square", gram.slice(rows), gram.columns(cols), {}, write_to(square), {});
      emit_map(mesh, "muon.polynomial", kMuonCoefficients,
               {gram.slice(rows).columns(cols), square, indices.slice(rows).reshape({rows.size(), 1}),
                indices.slice(cols), write_to(block)});
    });
    const Tensor next = Tensor::empty(device, x.shape(), x.dtype());
    emit_gemm(mesh, "muon.product", tall ? x : factor, tall ? factor : x, {}, write_to(next), {});
    x = next;
  }
  return x;
}

double orthogonalization_cost(const Shape& shape) {
  constexpr double kSymmetricShare = 0.6;
  const auto shorter = static_cast<double>(std::ranges::min(shape));
  const auto longer = static_cast<double>(std::ranges::max(shape));
  return shorter * shorter * (longer + kSymmetricShare * (longer + shorter));
}

}  // namespace weft::detail
