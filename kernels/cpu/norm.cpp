#include "weft/kernels/cpu/cpu_kernels.h"
#include "weft/kernels/cpu/rows.h"
#include "weft/kernels/cpu/simd.h"
#include "weft/kernels/row_formulas.h"

namespace weft::detail::cpu {
namespace {

/// Room for the weight, and for one row of each operand.
struct NormBuffers {
  NormBuffers(Scratch& scratch, int64_t width, int64_t cols)
      : weight(scratch.take<float>(width)),
        x(scratch.take<float>(cols)),
        other(scratch.take<float>(cols)),
        result(scratch.take<float>(cols)) {}

  float* weight;
  float* x;
  float* other;
  float* result;
};

/// Calls body(task, buffers, weights, row) for each row, with the rows cut into `tasks`. A row of many short runs, as
/// heads are, is then loaded and stored in one piece.
template <class Body>
void for_normalised_rows(Workers& workers, int64_t tasks, const View& x, const View& weight, float offset,
                         const Body& body) {
  const int64_t width = weight.cols;
  if (x.size() == 0) return;
  workers.run(
      tasks, [&](Scratch& scratch) { return NormBuffers(scratch, width, x.cols); },
      [&](int64_t task, NormBuffers buffers) {
        const float* const stored = load(weight, 0, {0, width}, buffers.weight);
        for (int64_t i = 0; offset != 0 && i < width; ++i) buffers.weight[i] = stored[i] + offset;
        const float* const weights = offset != 0 ? buffers.weight : stored;
        const Range rows = part_of(x.rows, task, tasks);
        vectorized([&] {
          for (int64_t row = rows.begin; row < rows.end; ++row) body(task, buffers, weights, row);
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
  const Range all{0, args.x.cols};
  const int64_t width = args.weight.cols;
  const auto forward = [&](int64_t /*task*/, NormBuffers buffers, const float* w, int64_t row) {
    const float* x = load(args.x, row, all, buffers.x);
    if (args.residual) {
      const float* const addend = load(args.residual, row, all, buffers.other);
      float* const sum = destination(args.total, row, all, buffers.result);
      for_lanes(all.end, [&](int64_t i) { sum[i] = x[i] + addend[i]; });
      store(args.total, row, all, sum);
      x = load(args.total, row, all, buffers.x);
    }
    const float* const shift = args.bias ? load(args.bias, 0, {0, width}, buffers.other) : nullptr;
    float* const out = destination(args.out, row, all, buffers.result);
    for (int64_t run = 0, first = 0; first < all.end; ++run, first += width) {
      const float* values = x + first;
      if (args.means) {
        const float mean = sum_of(width, [&](int64_t i) { return values[i]; }) / static_cast<float>(width);
        args.means.row<float>(row)[run] = mean;
        values = centre(values, width, mean, buffers.x + first);
      }
      const float squares = sum_of(width, [&](int64_t i) { return values[i] * values[i]; });
      const float scale = formulas::inverse_rms(squares / static_cast<float>(width), options.epsilon);
      args.inverse_rms.row<float>(row)[run] = scale;
      for_lanes(width, [&](int64_t i) { out[first + i] = formulas::rms_norm(values[i], w[i], scale); });
      if (shift != nullptr) for_lanes(width, [&](int64_t i) { out[first + i] += shift[i]; });
    }
    store(args.out, row, all, out);
  };
  for_normalised_rows(workers_, workers_.tasks_for(args.x.rows, args.x.size()), args.x, args.weight,
                      options.weight_offset, forward);
}

void CpuKernels::layer_norm_backward(const NormBackwardOperands<>& args, NormOptions options) {
  const int64_t tasks = workers_.tasks_for(args.x.rows, args.x.size()), width = args.weight.cols;
  const Range all{0, args.x.cols};
  const View partial_sums = workers_.shared_matrix(tasks, width);
  set_to_zero(partial_sums);
  const auto backward = [&](int64_t task, NormBuffers buffers, const float* w, int64_t row) {
    const float* const x = load(args.x, row, all, buffers.x);
    const float* const grad_out = load(args.grad_out, row, all, buffers.other);
    float* const grad_x = args.grad_x ? destination(args.grad_x, row, all, buffers.result) : nullptr;
    for (int64_t run = 0, first = 0; first < all.end; ++run, first += width) {
      const float* values = x + first;
      if (args.means) values = centre(values, width, args.means.row<float>(row)[run], buffers.x + first);
      const float* const grad = grad_out + first;
      const float scale = args.inverse_rms.row<float>(row)[run];
      const auto share = [&](int64_t i) { return formulas::rms_norm_grad_weight(grad[i], values[i], scale); };
      if (args.grad_weight) {
        float* const sums = partial_sums.row<float>(task);
        for_lanes(width, [&](int64_t i) { sums[i] += share(i); });
      }
      if (grad_x == nullptr) continue;
      const float projection = sum_of(width, [&](int64_t i) { return share(i) * w[i]; }) / static_cast<float>(width);
      const float drift =
          args.means ? sum_of(width, [&](int64_t i) { return grad[i] * w[i]; }) / static_cast<float>(width) : 0.0F;
      for_lanes(width, [&](int64_t i) {
        grad_x[first + i] = formulas::rms_norm_grad_x(grad[i], values[i], w[i], scale, projection, drift);
      });
    }
    if (grad_x != nullptr) store(args.grad_x, row, all, grad_x);
  };
  for_normalised_rows(workers_, tasks, args.x, args.weight, options.weight_offset, backward);
  if (!args.grad_weight) return;
  const View first = rows_of(partial_sums, {0, 1});
  for (int64_t task = 1; task < tasks; ++task) store(accumulating(first), rows_of(partial_sums, {task, task + 1}));
  store(args.grad_weight, first);
}

}  // namespace weft::detail::cpu
