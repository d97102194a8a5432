#include "tests/kernels/reference.h"

#include <Eigen/Core>
#include <complex>

namespace weft::reference {
namespace {

using Dense = Eigen::Matrix<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

Dense dense(const Matrix& matrix) { return Eigen::Map<const Dense>(matrix.values.data(), matrix.rows, matrix.cols); }

Matrix plain(const Dense& matrix) {
  Matrix result(matrix.rows(), matrix.cols());
  std::copy_n(matrix.data(), matrix.size(), result.values.begin());
  return result;
}

// One instance of Eigen's product keeps this file quick to compile.
Dense times(const Dense& a, const Dense& b) { return a.lazyProduct(b); }

Dense softmax(Dense scores) {
  for (auto row : scores.rowwise()) {
    const double largest = row.maxCoeff();
    for (double& score : row) score = std::isinf(largest) ? 0 : std::exp(score - largest);
    if (!std::isinf(largest)) row /= row.sum();
  }
  return scores;
}

/// What to add to the scores of one sequence: 0 where the query sees the key, and -inf elsewhere.
Dense mask_of(const AttentionOptions& options, const Masks& masks, int64_t sequence, int64_t keys) {
  const int64_t seq = options.seq;
  std::vector<int> document(seq);
  for (int64_t token = 1; token < seq && masks.positions.rows > 0; ++token) {
    document[token] = document[token - 1] + (masks.positions(sequence * seq + token, 0) == 0 ? 1 : 0);
  }
  Dense mask = Dense::Zero(seq, keys);
  for (int64_t query = 0; query < seq; ++query) {
    for (int64_t key = 0; key < keys; ++key) {
      const int64_t behind = (keys - key) - (seq - query);
      if ((options.causal && (behind < 0 || (options.window > 0 && behind >= options.window))) ||
          (masks.first_key.rows > 0 && double(key) < masks.first_key.broadcast(sequence, query)) ||
          (masks.end_key.rows > 0 && double(key) >= masks.end_key.broadcast(sequence, query)) ||
          (masks.positions.rows > 0 && document[key] != document[query])) {
        mask(query, key) = -INFINITY;
      }
    }
  }
  return mask;
}

}  // namespace

Matrix operator+(const Matrix& a, const Matrix& b) {
  Matrix result = a;
  for (int64_t row = 0; row < a.rows; ++row) {
    for (int64_t col = 0; col < a.cols; ++col) result(row, col) += b.broadcast(row, col);
  }
  return result;
}

Matrix block(const Matrix& matrix, int64_t row, int64_t col, int64_t rows, int64_t cols) {
  return plain(dense(matrix).block(row, col, rows, cols));
}

Matrix sum(const Matrix& in, int64_t rows, int64_t cols, SumOptions options) {
  Matrix result(rows, cols);
  for (int64_t row = 0; row < in.rows; ++row) {
    for (int64_t col = 0; col < in.cols; ++col) {
      result(rows == 1 ? 0 : row, cols == 1 ? 0 : col) += in(row, col) * (options.squares ? in(row, col) : 1);
    }
  }
  return result;
}

Matrix product(const Matrix& a, const Matrix& b, GemmOptions options) {
  return plain(times(options.transpose_a ? Dense(dense(a).transpose()) : dense(a),
                     options.transpose_b ? Dense(dense(b).transpose()) : dense(b)));
}

Matrix rope_table(int64_t positions, int64_t head_dim) {
  Matrix table(positions, head_dim);
  for (int64_t position = 0; position < positions; ++position) {
    for (int64_t i = 0; i < head_dim / 2; ++i) {
      const double angle = double(position) * std::pow(100.0, -2.0 * double(i) / double(head_dim));
      table(position, i) = std::cos(angle);
      table(position, head_dim / 2 + i) = std::sin(angle);
    }
  }
  return table;
}

Matrix rope(const Matrix& x, const Matrix& table, RopeOptions options, const Matrix& positions) {
  Matrix result = x;
  const int64_t half = table.cols / 2;
  for (int64_t row = 0; row < x.rows && half > 0; ++row) {
    const int64_t position = positions.rows > 0 ? int64_t(positions(row, 0)) : (options.first_token + row) % table.rows;
    for (int64_t col = 0; col < x.cols; ++col) {
      const int64_t i = col % table.cols;
      if (i >= half) continue;
      const std::complex turn(table(position, i), table(position, half + i));
      const auto turned = std::complex(x(row, col), x(row, col + half)) * (options.inverse ? std::conj(turn) : turn);
      result(row, col) = turned.real();
      result(row, col + half) = turned.imag();
    }
  }
  return result;
}

Norm rms_norm(const Matrix& x, const Matrix& weight, const Matrix& grad_out, double epsilon) {
  const int64_t width = weight.cols;
  Norm result{x, Matrix(x.rows, x.cols / width), x, Matrix(1, width)};
  for (int64_t start = 0; start < x.rows * x.cols; start += width) {
    const auto run = [&](auto& matrix, int64_t first) { return Eigen::ArrayXd::Map(&matrix.values[first], width); };
    const Eigen::ArrayXd values = run(x, start);
    const Eigen::ArrayXd grad_unit = run(grad_out, start) * run(weight, 0);
    const double rms = std::sqrt(values.square().mean() + epsilon);
    result.inverse_rms.values[start / width] = 1 / rms;
    run(result.out, start) = values / rms * run(weight, 0);
    run(result.grad_x, start) = grad_unit / rms - values * (grad_unit * values).mean() / std::pow(rms, 3);
    run(result.grad_weight, 0) += run(grad_out, start) * values / rms;
  }
  return result;
}

Attention attention(const Matrix& q, const Matrix& k, const Matrix& v, const Matrix& table, const Matrix& grad_out,
                    const AttentionOptions& options, const Masks& masks) {
  const int64_t seq = options.seq, key_seq = options.key_seq > 0 ? options.key_seq : seq;
  const int64_t dim = options.head_dim;
  const double scale = options.scale > 0 ? options.scale : 1 / std::sqrt(double(dim));

  Dense queries = dense(rope(q, table, {}, masks.positions)), keys = dense(rope(k, table, {}, masks.positions)),
        values = dense(v);
  Dense grads = dense(grad_out), out = Dense::Zero(q.rows, q.cols), grad_q = out;
  Dense grad_k = Dense::Zero(k.rows, k.cols), grad_v = grad_k;
  for (int64_t row = 0; row < q.rows; row += seq) {
    const Dense mask = mask_of(options, masks, row / seq, key_seq);
    for (int64_t head = 0; head < q.cols / dim; ++head) {
      const int64_t kv_head = (options.first_head + head) / options.group - options.first_kv_head;
      const auto own = [&](Dense& x) { return x.block(row, head * dim, seq, dim); };
      const auto shared = [&](Dense& x) { return x.block(row / seq * key_seq, kv_head * dim, key_seq, dim); };
      const Dense p = softmax(times(own(queries), shared(keys).transpose()) * scale + mask);
      own(out) = times(p, shared(values));
      shared(grad_v) += times(p.transpose(), own(grads));
      Dense grad_scores = p.cwiseProduct(times(own(grads), shared(values).transpose())) * scale;
      for (int64_t i = 0; i < seq; ++i) grad_scores.row(i) -= grad_scores.row(i).sum() * p.row(i);
      own(grad_q) = times(grad_scores, shared(keys));
      shared(grad_k) += times(grad_scores.transpose(), own(queries));
    }
  }
  return {plain(out), rope(plain(grad_q), table, {.inverse = true}, masks.positions),
          rope(plain(grad_k), table, {.inverse = true}, masks.positions), plain(grad_v)};
}

Matrix one_hot(const Matrix& ids, int64_t first, int64_t cols) {
  Matrix result(ids.rows, cols);
  for (int64_t row = 0; row < ids.rows; ++row) {
    for (int64_t col = 0; col < cols; ++col) result(row, col) = ids(row, 0) == double(first + col) ? 1 : 0;
  }
  return result;
}

Loss cross_entropy(const Matrix& logits, const Matrix& targets, double grad_loss) {
  const Dense p = softmax(dense(logits));
  Loss result{Matrix(logits.rows, 1), Matrix(logits.rows, logits.cols)};
  for (int64_t row = 0; row < logits.rows; ++row) {
    const auto target = static_cast<int64_t>(targets(row, 0));
    if (target < 0) continue;
    result.losses(row, 0) = -std::log(p(row, target));
    for (int64_t col = 0; col < logits.cols; ++col) result.grad_logits(row, col) = grad_loss * p(row, col);
    result.grad_logits(row, target) -= grad_loss;
  }
  return result;
}

}  // namespace weft::reference
