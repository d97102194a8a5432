#include "weft/kernels/cpu/cpu_kernels.h"
#include "weft/kernels/cpu/lookahead.h"
#include "weft/kernels/cpu/panels.h"

// A task packs a block of the right factor into the L2 cache, and passes the left factor over it strip by strip.
// Whatever will be needed next is fetched from memory during the multiplications, which leave the memory bus idle.

namespace weft::cpu {
namespace {

constexpr int64_t kBlockBytes = 512 << 10;  ///< Half of the L2 cache of a CPU with AVX-512.
constexpr int64_t kMostRows = 4096;
constexpr int64_t kMostCols = 1024;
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
  struct Buffers {
    Factor left;
    Factor right;
    View sums;
    float* bias;
  };

  Gemm(GemmOperand left, GemmOperand right, View bias, View out, int threads)
      : left_(left), right_(right), bias_(bias), out_(out), dtype_(factor_type(left.view.dtype)), threads_(threads) {
    const int64_t steps = std::max<int64_t>(1, steps_in(left.depth(), dtype_));
    depth_parts_ = ceil_div<int64_t>(steps, left.lines_are_rows ? 512 : 256);
    const int64_t width = kBlockBytes / (ceil_div(steps, depth_parts_) * kCacheLine) * kPanel;
    col_parts_ = ceil_div(out.cols, std::min(width, kMostCols));
    row_parts_ = ceil_div(out.rows, kMostRows);
    while (tasks() % threads != 0 && tasks() < 4 * threads && out.size() * steps / tasks() > (1 << 20)) {
      ++(out.rows / row_parts_ > out.cols / col_parts_ ? row_parts_ : col_parts_);
    }
  }

  int64_t tasks() const { return row_parts_ * col_parts_; }

  Buffers lay_out(Scratch& scratch) const {
    const int64_t rows = round_up(ceil_div(out_.rows, row_parts_), kPanel);
    const int64_t cols = round_up(ceil_div(out_.cols, col_parts_), kPanel);
    const int64_t depth = round_up(ceil_div(left_.depth(), depth_parts_), 2 * kPanel);
    return {Factor::packed(scratch, kBand, depth, dtype_), Factor::packed(scratch, cols, depth, dtype_),
            scratch.matrix(keeps_sums() ? rows : kStrip, cols), scratch.take<float>(cols)};
  }

  void run(int64_t task, const Buffers& buffers) const {
    for (int64_t part = 0; part < depth_parts_; ++part) {
      // Tasks take equally long, so this thread's next one is likely to be a round later.
      const Block next = part + 1 < depth_parts_ ? block(task, part + 1) : block(task + threads_, 0);
      multiply_block(block(task, part), next, buffers);
    }
  }

 private:
  struct Block {
    Range rows;
    Range cols;
    Range depth;
  };

  Block block(int64_t task, int64_t part) const {
    if (task >= tasks()) return {};
    return {part_of(out_.rows, task / col_parts_, row_parts_, kPanel),
            part_of(out_.cols, task % col_parts_, col_parts_, kPanel),
            part_of(left_.depth(), part, depth_parts_, 2 * kPanel)};
  }

  /// Whether sums over part of the depth wait in scratch memory, because `out` would round them.
  bool keeps_sums() const { return depth_parts_ > 1 && out_.dtype != DType::f32; }

  Factor left_factor(Range rows, Range depth, const Factor& buffer) const {
    if (left_.lines_are_rows && left_.view.dtype == dtype_ && rows.size() % kStrip == 0 && depth.size() % 2 == 0) {
      return Factor::in_place(left_.block(rows, depth));
    }
    left_.pack(rows, depth, buffer);
    return buffer;
  }

  void multiply_block(const Block& block, const Block& next, const Buffers& buffers) const {
    const auto [rows, cols, depth] = block;
    const bool first = depth.begin == 0;
    const bool stores = !keeps_sums() || depth.end == left_.depth();
    const bool adds = out_.accumulate || (!keeps_sums() && !first);
    const float* const bias = bias_ && first ? load(bias_, 0, cols, buffers.bias) : nullptr;
    const auto following = [&](Range part, int64_t length) {
      return Range{part.end, std::min(rows.end, part.end + length)};
    };
    const auto sums_of = [&](Range strip) {
      const int64_t start = keeps_sums() ? strip.begin - rows.begin : 0;
      return accumulating(block_of(buffers.sums, {start, start + strip.size()}, {0, cols.size()}),
                          keeps_sums() && !first);
    };

    right_.pack(cols, depth, buffers.right);
    for_pieces(rows, kBand, [&](Range band) {
      const Factor left = left_factor(band, depth, buffers.left);
      const View next_left =
          band.end < rows.end
              ? left_.block(following(band, kBand), depth)
              : left_.block({next.rows.begin, std::min(next.rows.end, next.rows.begin + kBand)}, next.depth);
      for_pieces(band, kStrip, [&](Range strip) {
        Lookahead lookahead;
        if (stores) lookahead.add(block_of(out_, following(strip, kStrip), cols));
        if (keeps_sums()) lookahead.add(sums_of(following(strip, kStrip)));
        lookahead.add(next_left, (strip.begin - band.begin) / kStrip, ceil_div(band.size(), kStrip));
        lookahead.add(right_.block(next.cols, next.depth), (strip.begin - rows.begin) / kStrip,
                      ceil_div(rows.size(), kStrip));

        const View out = accumulating(block_of(out_, strip, cols), adds);
        const bool direct = out.dtype == DType::f32 && out.rows == kStrip && out.cols % kPanel == 0;
        const View sums = direct ? out : sums_of(strip);
        multiply(left.after_lines(strip.begin - band.begin), buffers.right, depth.size(), sums, lookahead.lines());
        if (bias != nullptr) store(accumulating(sums), {.data = const_cast<float*>(bias), .stride = 0});
        if (stores && !direct) store(out, sums);
      });
    });
  }

  GemmOperand left_;
  GemmOperand right_;
  View bias_;
  View out_;
  DType dtype_;
  int64_t threads_;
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
