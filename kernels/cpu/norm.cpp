#include "weft/kernels/cpu/cpu_kernels.h"
#include "weft/kernels/cpu/rows.h"
#include "weft/kernels/cpu/simd.h"
#include "weft/kernels/row_formulas.h"

// A norm takes a block of rows at a time, and makes each of its passes over the whole block. The sums of different rows
// then overlap in the processor, where one row would have to wait for its own.

namespace weft::detail::cpu {
namespace {

/// Room for the weight and the bias, and for a block of each operand.
struct NormBuffers {
  /// Three blocks of this size stay in the L1 cache.
  static constexpr int64_t kBlockElements = 2048;

  NormBuffers(Scratch& scratch, int64_t width, int64_t cols)
      : rows(std::max<int64_t>(1, kBlockElements / cols)),
        weight(scratch.take<float>(width)),
        bias(scratch.take<float>(width)),
        sums(scratch.take<float>(2 * rows * (cols / width))),
        x(scratch.matrix(rows, cols)),
        other(scratch.matrix(rows, cols)),
        result(scratch.matrix(rows, cols)) {}

  int64_t rows;
  float* weight;
  float* bias;
  float* sums;  ///< Two for each run.
  View x;
  View other;
  View result;
};

/// The part of a row that is normalised on its own: all of it, or one head.
struct Run {
  int64_t row;    ///< In the block.
  int64_t index;  ///< In the row.
  int64_t width;

  float* in(const View& block) const { return block.row<float>(row) + index * width; }
  float& statistic(const View& block) const { return block.row<float>(row)[index]; }
};

struct Block {
  Range rows;
  int64_t runs_in_row;
  int64_t width;

  View of(const View& operand) const { return operand ? rows_of(operand, rows) : View{}; }
  /// Where to compute what `finish` will store.
  View destination(const View& operand, const View& buffer) const {
    return operand.dtype == DType::f32 && !operand.accumulate ? of(operand) : buffer;
  }
  void finish(const View& operand, const View& values) const {
    if (values.data != of(operand).data) store(of(operand), values);
  }

  template <class Body>
  void for_runs(const Body& body) const {
    for (int64_t row = 0; row < rows.size(); ++row) {
      for (int64_t index = 0; index < runs_in_row; ++index) body(Run{row, index, width});
    }
  }
  template <class Term>
  float mean_of(const Term& term) const {
    return sum_of(width, term) / static_cast<float>(width);
  }

  /// `values` less their `means`, in `buffer`, which they may be in already.
  View centred(const View& values, const View& means, const View& buffer) const {
    for_runs([&](Run run) {
      const float* const from = run.in(values);
      float* const to = run.in(buffer);
      const float mean = run.statistic(means);
      for_lanes(width, [&](int64_t i) { to[i] = from[i] - mean; });
    });
    return buffer;
  }
};

/// Calls body(task, buffers, weights, block) for each block of rows, with the rows cut into `tasks`.
template <class Body>
void for_blocks(Workers& workers, int64_t tasks, const View& x, const View& weight, float offset, const Body& body) {
  const int64_t width = weight.cols;
  if (x.size() == 0) return;
  workers.run(
      tasks, [&](Scratch& scratch) { return NormBuffers(scratch, width, x.cols); },
      [&](int64_t task, const NormBuffers& buffers) {
        const float* const stored = load(weight, 0, {0, width}, buffers.weight);
        for (int64_t i = 0; offset != 0 && i < width; ++i) buffers.weight[i] = stored[i] + offset;
        const float* const weights = offset != 0 ? buffers.weight : stored;
        vectorized([&] {
          for_pieces(part_of(x.rows, task, tasks), buffers.rows,
                     [&](Range rows) { body(task, buffers, weights, Block{rows, x.cols / width, width}); });
        });
      });
}

/// Starts to fetch the run's place in the next block.
void fetch_ahead(const View& operand, const Block& block, Run run) {
  const int64_t row = block.rows.end + run.row;
  if (row < operand.rows) prefetch(operand, row, {run.index * run.width, (run.index + 1) * run.width});
}

}  // namespace

void CpuKernels::layer_norm(const NormOperands<>& args, NormOptions options) {
  const int64_t width = args.weight.cols;
  const auto forward = [&](int64_t /*task*/, const NormBuffers& buffers, const float* w, const Block& block) {
    View x = load(block.of(args.x), buffers.x);
    if (args.residual) {
      const View addend = load(block.of(args.residual), buffers.other);
      const View total = block.destination(args.total, buffers.result);
      block.for_runs([&](Run run) {
        fetch_ahead(args.residual, block, run);
        const float *const a = run.in(x), *const b = run.in(addend);
        float* const sum = run.in(total);
        for_lanes(width, [&](int64_t i) { sum[i] = a[i] + b[i]; });
      });
      block.finish(args.total, total);
      x = load(block.of(args.total), buffers.x);
    }
    if (const View means = block.of(args.means)) {
      block.for_runs([&](Run run) {
        run.statistic(means) = block.mean_of([values = run.in(x)](int64_t i) { return values[i]; });
      });
      x = block.centred(x, means, buffers.x);
    }
    const View scales = block.of(args.inverse_rms);
    block.for_runs([&](Run run) {
      fetch_ahead(args.x, block, run);
      const float squares = block.mean_of([values = run.in(x)](int64_t i) { return values[i] * values[i]; });
      run.statistic(scales) = formulas::inverse_rms(squares, options.epsilon);
    });
    const float* const shift = args.bias ? load(args.bias, 0, {0, width}, buffers.bias) : nullptr;
    const View result = block.destination(args.out, buffers.result);
    block.for_runs([&](Run run) {
      fetch_ahead(args.out, block, run);
      const float* const values = run.in(x);
      float* const out = run.in(result);
      const float scale = run.statistic(scales);
      for_lanes(width, [&](int64_t i) { out[i] = formulas::rms_norm(values[i], w[i], scale); });
      if (shift != nullptr) for_lanes(width, [&](int64_t i) { out[i] += shift[i]; });
    });
    block.finish(args.out, result);
  };
  for_blocks(workers_, workers_.tasks_for(args.x.rows, args.x.size()), args.x, args.weight, options.weight_offset,
             forward);
}

void CpuKernels::layer_norm_backward(const NormBackwardOperands<>& args, NormOptions options) {
  const int64_t tasks = workers_.tasks_for(args.x.rows, args.x.size()), width = args.weight.cols;
  const View partial_sums = workers_.shared_matrix(tasks, width);
  set_to_zero(partial_sums);
  const auto backward = [&](int64_t task, const NormBuffers& buffers, const float* w, const Block& block) {
    View x = load(block.of(args.x), buffers.x);
    if (args.means) x = block.centred(x, block.of(args.means), buffers.x);
    const View grad_out = load(block.of(args.grad_out), buffers.other), scales = block.of(args.inverse_rms);
    float* sums = buffers.sums;
    block.for_runs([&](Run run) {
      fetch_ahead(args.x, block, run);
      fetch_ahead(args.grad_out, block, run);
      const float *const values = run.in(x), *const grad = run.in(grad_out);
      const float scale = run.statistic(scales);
      const auto share = [&](int64_t i) { return formulas::rms_norm_grad_weight(grad[i], values[i], scale); };
      if (args.grad_weight) {
        float* const grad_weight = partial_sums.row<float>(task);
        for_lanes(width, [&](int64_t i) { grad_weight[i] += share(i); });
      }
      if (!args.grad_x) return;
      *sums++ = block.mean_of([&](int64_t i) { return share(i) * w[i]; });
      *sums++ = args.means ? block.mean_of([&](int64_t i) { return grad[i] * w[i]; }) : 0.0F;
    });
    if (!args.grad_x) return;
    const View result = block.destination(args.grad_x, buffers.result);
    sums = buffers.sums;
    block.for_runs([&](Run run) {
      fetch_ahead(args.grad_x, block, run);
      const float *const values = run.in(x), *const grad = run.in(grad_out);
      float* const grad_x = run.in(result);
      const float scale = run.statistic(scales), projection = *sums++, drift = *sums++;
      for_lanes(width, [&](int64_t i) {
        grad_x[i] = formulas::rms_norm_grad_x(grad[i], values[i], w[i], scale, projection, drift);
      });
    });
    block.finish(args.grad_x, result);
  };
  for_blocks(workers_, tasks, args.x, args.weight, options.weight_offset, backward);
  if (!args.grad_weight) return;
  const View first = rows_of(partial_sums, {0, 1});
  for (int64_t task = 1; task < tasks; ++task) store(accumulating(first), rows_of(partial_sums, {task, task + 1}));
  store(args.grad_weight, first);
}

}  // namespace weft::detail::cpu
