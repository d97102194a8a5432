#pragma once

#include "weft/kernels/cpu/tiling.h"
#include "weft/kernels/kernels.h"

namespace weft::detail::cpu {

/// A GEMM with GemmOptions::quantized, cut into tasks. Its sums are exact, so no result depends on how it is cut.
///
/// The depth is taken in runs. Each has its own scales for the operands that are rounded here, and is added to `out` in
/// turn. A task rounds its rows of the left factor once for each run, and passes them over the right factor block by
/// block.
class Int8Gemm {
 public:
  /// The run of a weight's gradient, in tokens. A token with large values spoils the precision of no others than these.
  static constexpr int64_t kColumnRun = 1024;
  /// The run of the other products, whose sums then fit 32 bits.
  static constexpr int64_t kRowRun = 1 << 16;

  struct Buffers {
    Factor left;
    Factor right;
    View sums;
    View offsets;  ///< What the left factor's kCodeOffset adds to each column's sums.
    View bias;
    float* left_scales;
    float* right_scales;
    float* temporary;  ///< The scales of a weight that lie along the depth, or what the rounding needs.
  };

  Int8Gemm(const GemmOperands<>& args, GemmOptions options, int threads);

  int64_t tasks() const { return tiling_.tasks(); }
  Buffers lay_out(Scratch& scratch) const;
  /// Meanwhile it fetches the start of the thread's next task, which is `then` of `owner`.
  void run(int64_t task, const Buffers& buffers, const Int8Gemm& owner, int64_t then) const;
  void run(int64_t task, const Buffers& buffers) const { run(task, buffers, *this, task + 1); }

 private:
  /// What one packing of the right factor serves for.
  struct Block {
    Range rows, cols;
    Range run;
    Range depth;  ///< Counted from the start of the run.
    bool is_leftmost = false;
  };

  /// Whether the result's columns are a weight's, and so must go through `hadamard` again, in whole blocks.
  bool mixes_result() const { return !options_.transpose_a && !options_.transpose_b; }
  int64_t unpadded_depth() const { return options_.transpose_a ? args_.a.rows : args_.a.cols; }
  Range unpadded(Range run) const { return {run.begin, std::min(run.end, unpadded_depth())}; }
  int64_t summed_cols(const Block& block) const;
  int64_t deepest_part() const;
  int64_t blocks_in(int64_t task) const { return ceil_div(tiling_.cols(task).size(), width_) * parts_; }
  Block block_at(int64_t task, Range run, int64_t index) const;
  /// A block's codes in the weight, as a matrix of steps.
  View weight_block(const Block& block) const;
  /// The same, to be fetched ahead. It is absent if there is no such block, or no weight.
  View weight_ahead(int64_t task, Range run, int64_t index) const;
  void pack_right(const Block& block, const Buffers& buffers) const;
  void multiply_block(const Block& block, const View& next_right, const Buffers& buffers) const;
  void store_strip(const Block& block, Range strip, const View& sums, const View& bias, const Buffers& buffers) const;

  GemmOperands<> args_;
  GemmOptions options_;
  int64_t depth_;  ///< In whole blocks, if the operands are mixed along it.
  int64_t run_;    ///< The longest.
  int64_t parts_;  ///< Into how many a run is cut, so that a block can be wide enough.
  Tiling tiling_;
  int64_t width_;  ///< Of a block.
};

}  // namespace weft::detail::cpu
