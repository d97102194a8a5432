#include "weft/kernels/cpu/cpu_kernels.h"
#include "weft/kernels/cpu/rows.h"
#include "weft/kernels/cpu/simd.h"
#include "weft/kernels/row_formulas.h"

namespace weft::detail::cpu {
namespace {

/// Room for one normalised run of each operand.
struct NormBuffers {
  NormBuffers(Scratch& scratch, int64_t width)
      : weight(scratch.take<float>(width)),
        x(scratch.take<float>(width)),
        other(scratch.take<float>(width)),
        result(scratch.take<float>(width)) {}

  float* weight;
  float* x;
  float* other;
  float* result;
};

/// Calls body(task, buffers, weights, row, run, cols) for each normalised run, with the rows cut into `tasks`.
template <class Body>
void for_normalised_runs(Workers& workers, int64_t tasks, const View& x, const View& weight, float offset,
                         const Body& body) {
  const int64_t width = weight.cols;
  if (x.size() == 0) return;
  workers.run(
      tasks, [&](Scratch& scratch) { return NormBuffers(scratch, width); },
      [&](int64_t task, NormBuffers buffers) {
        const float* const stored = load(weight, 0, {0, width}, buffers.weight);
        for (int64_t i = 0; offset != 0 && i < width; ++i) buffers.weight[i] = stored[i] + offset;
        const float* const weights = offset != 0 ? buffers.weight : stored;
        const Range rows = part_of(x.rows, task, tasks);
        vectorized([&] {
          for (int64_t row = rows.begin; row < rows.end; ++row) {
            for (int64_t run = 0; run * width < x.cols; ++run) {
              body(task, buffers, weights, row, run, Range{run * width, (run + 1) * width});
            }
          }
        });
      });
}

/// `values` less their `mean`, in `buffer`, which they may be in already.
const float* centre(const float* values, int64_t count, float mean, float* buffer) {
  for_lanes(count, [&](int64_t i) { buffer[i] = values[i] - mean; });
  return buffer;
}

}  // namespace

void CpuKernels::layer_norm(const NormOperands<>& args, NormOptions options) {
  const auto forward = [&](int64_t /*task*/, NormBuffers buffers, const float* w, int64_t row, int64_t run,
                           Range cols) {
    const int64_t width = cols.size();
    const float* values = load(args.x, row, cols, buffers.x);
    if (args.residual) {
      const float* const addend = load(args.residual, row, cols, buffers.other);
      float* const sum = destination(args.total, row, cols, buffers.result);
      for_lanes(width, [&](int64_t i) { sum[i] = values[i] + addend[i]; });
      store(args.total, row, cols, sum);
      values = load(args.total, row, cols, buffers.x);
    }
    if (args.means) {
      const float mean = sum_of(width, [&](int64_t i) { return values[i]; }) / static_cast<float>(width);
      args.means.row<float>(row)[run] = mean;
      values = centre(values, width, mean, buffers.x);
    }
    const float squares = sum_of(width, [&](int64_t i) { return values[i] * values[i]; });
    const float scale = formulas::inverse_rms(squares / static_cast<float>(width), options.epsilon);
    args.inverse_rms.row<float>(row)[run] = scale;
    float* const result = destination(args.out, row, cols, buffers.result);
    for_lanes(width, [&](int64_t i) { result[i] = formulas::rms_norm(values[i], w[i], scale); });
    if (args.bias) {
      const float* const shift = load(args.bias, 0, {0, width}, buffers.other);
      for_lanes(width, [&](int64_t i) { result[i] += shift[i]; });
    }
    store(args.out, row, cols, result);
  };
  for_normalised_runs(workers_, workers_.tasks_for(args.x.rows, args.x.size()), args.x, args.weight,
                      options.weight_offset, forward);
}

void CpuKernels::layer_norm_backward(const NormBackwardOperands<>& args, NormOptions options) {
  const int64_t tasks = workers_.tasks_for(args.x.rows, args.x.size());
  const View partial_sums = workers_.shared_matrix(tasks, args.weight.cols);
  set_to_zero(partial_sums);
  const auto backward = [&](int64_t task, NormBuffers buffers, const float* w, int64_t row, int64_t run, Range cols) {
    const int64_t width = cols.size();
    const float* values = load(args.x, row, cols, buffers.x);
    if (args.means) values = centre(values, width, args.means.row<float>(row)[run], buffers.x);
    const float* const grad = load(args.grad_out, row, cols, buffers.other);
    const float scale = args.inverse_rms.row<float>(row)[run];
    const auto share = [&](int64_t i) { return formulas::rms_norm_grad_weight(grad[i], values[i], scale); };
    if (args.grad_weight) {
      float* const sums = partial_sums.row<float>(task);
      for_lanes(width, [&](int64_t i) { sums[i] += share(i); });
    }
    if (!args.grad_x) return;
    const float projection = sum_of(width, [&](int64_t i) { return share(i) * w[i]; }) / static_cast<float>(width);
    const float drift =
        args.means ? sum_of(width, [&](int64_t i) { return grad[i] * w[i]; }) / static_cast<float>(width) : 0.0F;
    float* const result = destination(args.grad_x, row, cols, buffers.result);
    for_lanes(width, [&](int64_t i) {
      result[i] = formulas::rms_norm_grad_x(grad[i], values[i], w[i], scale, projection, drift);
    });
    store(args.grad_x, row, cols, result);
  };
  for_normalised_runs(workers_, tasks, args.x, args.weight, options.weight_offset, backward);
  if (!args.grad_weight) return;
  const View first = rows_of(partial_sums, {0, 1});
  for (int64_t task = 1; task < tasks; ++task) store(accumulating(first), rows_of(partial_sums, {task, task + 1}));
  store(args.grad_weight, first);
}

}  // namespace weft::detail::cpu
