#include "weft/kernels/cpu/rope.h"

#include "weft/kernels/cpu/cpu_kernels.h"
#include "weft/kernels/cpu/rows.h"
#include "weft/kernels/cpu/simd.h"
#include "weft/kernels/row_formulas.h"
#include "weft/runtime/error.h"

namespace weft::detail::cpu {

View rotate_head(const View& head, const View& table, const View& positions, RopeOptions options, const View& buffer) {
  const View values = load(head, buffer);
  vectorized([=] {
    const int64_t half = table.cols / 2;
    const float sign = options.inverse ? -1.0F : 1.0F;
    int64_t position = options.first_token % table.rows;
    for (int64_t row = 0; row < values.rows; ++row) {
      if (positions) position = *positions.row<int32_t>(options.first_token + row);
      const float* const angles = table.row<float>(position);
      const float* const from = values.row<float>(row);
      float* const to = buffer.row<float>(row);
      for_lanes(half, [&](int64_t i) {
        const auto turned = formulas::rotate(from[i], from[half + i], angles[i], sign * angles[half + i]);
        to[i] = turned.value[0];
        to[half + i] = turned.value[1];
      });
      if (++position == table.rows) position = 0;
    }
  });
  return block_of(buffer, {0, head.rows}, {0, head.cols});
}

void check_positions(const View& positions, const View& table) {
  for (int64_t row = 0; row < positions.rows; ++row) {
    const int32_t position = *positions.row<int32_t>(row);
    check(0 <= position && position < table.rows,
          "RoPE: position {} is outside a sequence of {}; count each document's positions from 0.", position,
          table.rows);
  }
}

void CpuKernels::rope(const RopeOperands<>& args, RopeOptions options) {
  constexpr int64_t kRows = 8;
  check_positions(args.positions, args.table);
  if (args.positions) options.first_token = 0;
  const int64_t tasks = workers_.tasks_for(args.x.rows, args.x.size());
  workers_.run(
      tasks, [&](Scratch& scratch) { return scratch.matrix(kRows, args.table.cols); },
      [&](int64_t task, const View& buffer) {
        for_pieces(part_of(args.x.rows, task, tasks), kRows, [&](Range rows) {
          const RopeOptions shifted{options.first_token + rows.begin, options.inverse};
          for_pieces({0, args.x.cols}, args.table.cols, [&](Range head) {
            store(block_of(args.out, rows, head),
                  rotate_head(block_of(args.x, rows, head), args.table, args.positions, shifted, buffer));
          });
        });
      });
}

}  // namespace weft::detail::cpu
