// The kernels that see more than two dimensions, through Strides.

#include "weft/kernels/cpu/cpu_kernels.h"
#include "weft/kernels/cpu/runs.h"
#include "weft/kernels/dropout_mask.h"

namespace weft::cpu {
namespace {

/// Goes by squares, so that a transpose uses the whole of each cache line that it reads.
template <class Word>
void gather_rows(const View& in, const View& out, const Strides& strides, Range part) {
  constexpr int64_t kSide = 32;
  const int64_t step = strides.col_stride;
  for_pieces(part, kSide, [&](Range rows) {
    const Word* starts[kSide];
    for (int64_t i = 0; i < rows.size(); ++i) starts[i] = in.row<Word>(0) + strides.row_start(rows.begin + i);
    for_pieces({0, out.cols}, step > 1 ? kSide : out.cols, [&](Range cols) {
      for (int64_t i = 0; i < rows.size(); ++i) {
        Word* const to = out.row<Word>(rows.begin + i);
        for (int64_t col = cols.begin; col < cols.end; ++col) to[col] = starts[i][col * step];
      }
    });
  });
}

}  // namespace

void CpuKernels::gather(View in, View out, Strides strides) {
  if (out.size() == 0) return;
  workers_.split(out.rows, out.cols, [&](Range rows) {
    (out.dtype == DType::bf16 ? gather_rows<uint16_t> : gather_rows<uint32_t>)(in, out, strides, rows);
  });
}

void CpuKernels::dropout(View x, View counter, View samples, View out, DropoutOptions options) {
  const Runs runs(out);
  workers_.split(runs.count(), runs.length(), [&](Range part) {
    runs.for_each(part, [&](int64_t row, Range cols) {
      RunBuffer buffer;
      formulas::DropoutMask mask(options, counter, samples, row, cols.begin);
      const float* const from = load(x, row, cols, buffer.values);
      float* const to = destination(out, row, cols, buffer.values);
      for (int64_t i = 0; i < cols.size(); ++i) to[i] = from[i] * mask.next();
      store(out, row, cols, to);
    });
  });
}

}  // namespace weft::cpu
