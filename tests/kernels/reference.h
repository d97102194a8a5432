#pragma once

#include <vector>

#include "weft/kernels/kernels.h"

// The kernels' mathematics in fp64, written apart from the formulas that the back ends share.

namespace weft::reference {

/// Row-major. It keeps Eigen out of the tests' own files.
struct Matrix {
  Matrix() = default;
  Matrix(int64_t rows, int64_t cols, double value = 0) : rows(rows), cols(cols), values(rows * cols, value) {}

  double& operator()(int64_t row, int64_t col) { return values[row * cols + col]; }
  double operator()(int64_t row, int64_t col) const { return values[row * cols + col]; }
  /// The element that broadcasting gives.
  double broadcast(int64_t row, int64_t col) const { return (*this)(rows == 1 ? 0 : row, cols == 1 ? 0 : col); }

  int64_t rows = 0;
  int64_t cols = 0;
  std::vector<double> values;
};

/// `b` is broadcast.
Matrix operator+(const Matrix& a, const Matrix& b);
Matrix block(const Matrix& matrix, int64_t row, int64_t col, int64_t rows, int64_t cols);
Matrix sum(const Matrix& in, int64_t rows, int64_t cols, SumOptions options);
Matrix product(const Matrix& a, const Matrix& b, GemmOptions options);
Matrix rope_table(int64_t positions, int64_t head_dim);
Matrix rope(const Matrix& x, const Matrix& table, RopeOptions options, const Matrix& positions = {});

struct Norm {
  Matrix out, inverse_rms, grad_x, grad_weight;
};
Norm rms_norm(const Matrix& x, const Matrix& weight, const Matrix& grad_out, double epsilon);

struct Attention {
  Matrix out, grad_q, grad_k, grad_v;
};
/// As in Kernels::attention. An empty matrix is absent.
struct Masks {
  Matrix first_key, end_key, positions;
};
/// An empty `table` means no rotation.
Attention attention(const Matrix& q, const Matrix& k, const Matrix& v, const Matrix& table, const Matrix& grad_out,
                    const AttentionOptions& options, const Masks& masks = {});

/// A row for each id, with a 1 in column id - first if that is one of `cols`.
Matrix one_hot(const Matrix& ids, int64_t first, int64_t cols);

struct Loss {
  Matrix losses, grad_logits;
};
Loss cross_entropy(const Matrix& logits, const Matrix& targets, double grad_loss);

}  // namespace weft::reference
