#include "weft/kernels/cpu/rope.h"

#include "weft/kernels/cpu/cpu_kernels.h"
#include "weft/kernels/cpu/rows.h"
#include "weft/kernels/cpu/simd.h"
#include "weft/kernels/row_formulas.h"

namespace weft::cpu {

void rotate_heads(const View& x, const View& table, const View& out, RopeOptions options, float* buffer) {
  vectorized([&] {
    const int64_t half = table.cols / 2;
    const float sign = options.inverse ? -1.0F : 1.0F;
    for (int64_t row = 0; row < x.rows; ++row) {
      const float* const angles = table.row<float>((options.first_token + row) % table.rows);
      for_pieces({0, x.cols}, table.cols, [&](Range head) {
        const float* const from = load(x, row, head, buffer);
        float* const to = destination(out, row, head, buffer);
        for_lanes(half, [&](int64_t i) {
          const auto turned = formulas::rotate(from[i], from[half + i], angles[i], sign * angles[half + i]);
          to[i] = turned.value[0];
          to[half + i] = turned.value[1];
        });
        store(out, row, head, to);
      });
    }
  });
}

void CpuKernels::rope(View x, View table, View out, RopeOptions options) {
  const int64_t tasks = workers_.tasks_for(x.rows, x.size());
  workers_.run(
      tasks, [&](Scratch& scratch) { return scratch.take<float>(table.cols); },
      [&](int64_t task, float* buffer) {
        const Range rows = part_of(x.rows, task, tasks);
        rotate_heads(rows_of(x, rows), table, rows_of(out, rows), {options.first_token + rows.begin, options.inverse},
                     buffer);
      });
}

}  // namespace weft::cpu
