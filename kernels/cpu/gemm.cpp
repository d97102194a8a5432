#include "weft/kernels/cpu/cpu_kernels.h"
#include "weft/kernels/cpu/panels.h"

namespace weft::cpu {
namespace {

constexpr int64_t kBlockBytes = 512 << 10;
constexpr int64_t kMostSteps = 512;
constexpr int64_t kMostRows = 2048;
constexpr int64_t kBand = 64;  ///< Rows of the left factor that are packed at once.

/// An operand of a GEMM, by lines and depth.
struct GemmOperand {
  View view;
  bool lines_are_rows;

  int64_t depth() const { return lines_are_rows ? view.cols : view.rows; }
  View block(Range lines, Range depth) const {
    return lines_are_rows ? block_of(view, lines, depth) : block_of(view, depth, lines);
  }
  void pack(Range lines, Range depth, const Factor& to) const {
    (lines_are_rows ? pack_rows : pack_columns)(block(lines, depth), to);
  }
};

class Gemm {
 public:
  Gemm(GemmOperand left, GemmOperand right, View bias, View out, int threads)
      : left_(left), right_(right), bias_(bias), out_(out), dtype_(factor_type(left.view.dtype)) {
    const int64_t steps = std::max<int64_t>(1, steps_in(left.depth(), dtype_));
    depth_parts_ = ceil_div(steps, kMostSteps);
    const int64_t width = kBlockBytes / (ceil_div(steps, depth_parts_) * kCacheLine) * kPanel;
    col_parts_ = ceil_div(out.cols, std::min<int64_t>(width, 1024));
    row_parts_ = ceil_div(out.rows, kMostRows);
    while (tasks() % threads != 0 && tasks() < 4 * threads && out.size() * steps / tasks() > (1 << 20)) {
      ++(out.rows / row_parts_ > out.cols / col_parts_ ? row_parts_ : col_parts_);
    }
  }

  struct Buffers {
    Factor left;
    Factor right;
    View sums;
    float* bias;
  };

  int64_t tasks() const { return row_parts_ * col_parts_; }

  Buffers lay_out(Scratch& scratch) const {
    const int64_t rows = round_up(ceil_div(out_.rows, row_parts_), kPanel);
    const int64_t cols = round_up(ceil_div(out_.cols, col_parts_), kPanel);
    const int64_t depth = round_up(ceil_div(left_.depth(), depth_parts_), 2 * kPanel);
    return {Factor::packed(scratch, kBand, depth, dtype_), Factor::packed(scratch, cols, depth, dtype_),
            scratch.matrix(keeps_sums() ? rows : kStrip, cols), scratch.take<float>(cols)};
  }

  void run(int64_t task, const Buffers& buffers) const {
    const Range rows = part_of(out_.rows, task / col_parts_, row_parts_, kPanel);
    const Range cols = part_of(out_.cols, task % col_parts_, col_parts_, kPanel);
    const float* const bias = bias_ ? load(bias_, 0, cols, buffers.bias) : nullptr;
    for (int64_t part = 0; part < depth_parts_; ++part) {
      const Range depth = part_of(left_.depth(), part, depth_parts_, 2 * kPanel);
      right_.pack(cols, depth, buffers.right);
      for_pieces(rows, kBand, [&](Range band) {
        const Factor left = left_factor(band, depth, buffers.left);
        for_pieces(band, kStrip, [&](Range strip) {
          const int64_t first = keeps_sums() ? strip.begin - rows.begin : 0;
          const View sums = block_of(buffers.sums, {first, first + strip.size()}, {0, cols.size()});
          multiply(left.after_lines(strip.begin - band.begin), buffers.right, depth.size(),
                   accumulating(sums, keeps_sums() && part > 0));
          if (bias != nullptr && part == 0) store(accumulating(sums), {const_cast<float*>(bias)});
          if (keeps_sums() && part + 1 < depth_parts_) return;
          store(accumulating(block_of(out_, strip, cols), out_.accumulate || (!keeps_sums() && part > 0)), sums);
        });
      });
    }
  }

 private:
  /// Whether sums over part of the depth wait in scratch memory, because `out` would round them.
  bool keeps_sums() const { return depth_parts_ > 1 && out_.dtype != DType::f32; }

  Factor left_factor(Range rows, Range depth, const Factor& buffer) const {
    if (left_.lines_are_rows && left_.view.dtype == dtype_ && rows.size() % kStrip == 0 && depth.size() % 2 == 0) {
      return Factor::in_place(left_.block(rows, depth));
    }
    left_.pack(rows, depth, buffer);
    return buffer;
  }

  GemmOperand left_;
  GemmOperand right_;
  View bias_;
  View out_;
  DType dtype_;
  int64_t row_parts_;
  int64_t col_parts_;
  int64_t depth_parts_;
};

}  // namespace

void CpuKernels::gemm(View a, View b, View bias, View out, GemmOptions options) {
  if (out.size() == 0) return;
  const Gemm gemm({a, !options.transpose_a}, {b, options.transpose_b}, bias, out, workers_.threads());
  workers_.run(
      gemm.tasks(), [&](Scratch& scratch) { return gemm.lay_out(scratch); },
      [&](int64_t task, const Gemm::Buffers& buffers) { gemm.run(task, buffers); });
}

}  // namespace weft::cpu
