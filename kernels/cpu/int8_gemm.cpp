#include "weft/kernels/cpu/int8_gemm.h"

#include <array>
#include <bit>

#include "weft/kernels/cpu/gemm.h"
#include "weft/kernels/cpu/hadamard.h"
#include "weft/kernels/cpu/int8_codes.h"
#include "weft/kernels/cpu/lookahead.h"
#include "weft/kernels/cpu/simd.h"

namespace weft::detail::cpu {
namespace {

constexpr int64_t kDeepestPart = 3072;
constexpr int64_t kPartGrain = kPanel * kCodesInStep;
constexpr int64_t kMostLeftCodes = 4 << 20;  ///< Of a task, which keeps them in the L3 cache.

int64_t steps_of(int64_t codes) { return ceil_div(codes, kCodesInStep); }

int64_t most_rows_for(int64_t run) {
  return std::clamp<int64_t>(std::bit_floor<uint64_t>(kMostLeftCodes / run), 256, 2048);
}

/// A left factor whose every code stands for zero.
Factor zero_codes() {
  static std::array<uint8_t, kCodesInStep> step{kCodeOffset, kCodeOffset, kCodeOffset, kCodeOffset};
  return {reinterpret_cast<std::byte*>(step.data()), 0, 0, 0, DType::i32};
}

}  // namespace

Int8Gemm::Int8Gemm(const GemmOperands<>& args, GemmOptions options, int threads)
    : args_(args),
      options_(options),
      depth_(round_up(unpadded_depth(), mixes_result() ? 1 : kHadamardSize)),
      run_(std::clamp<int64_t>(depth_, 1, options.transpose_a ? kColumnRun : kRowRun)),
      parts_(ceil_div(run_, kDeepestPart)),
      tiling_(args.out, depth_, most_rows_for(run_), args.out.cols, threads),
      width_(std::min(block_width(steps_of(deepest_part())), tiling_.widest())) {
  check_has_vnni();
}

int64_t Int8Gemm::summed_cols(const Block& block) const {
  static_assert(kHadamardSize == kPanel);
  return round_up(block.cols.size(), mixes_result() ? kHadamardSize : 1);
}

int64_t Int8Gemm::deepest_part() const { return round_up(ceil_div(run_, parts_), kPartGrain); }

Int8Gemm::Buffers Int8Gemm::lay_out(Scratch& scratch) const {
  const int64_t rows = tiling_.tallest();
  // Rows stay rows, an odd number of cache lines apart.
  const int64_t row_steps = (ceil_div(steps_of(run_), kPanel) | 1) * kPanel;
  return {options_.transpose_a ? Factor::packed(scratch, rows, steps_of(run_), DType::i32)
                               : Factor::in_place(scratch.matrix(rows, row_steps, DType::i32)),
          Factor::packed(scratch, width_, steps_of(deepest_part()), DType::i32),
          scratch.matrix(parts_ > 1 ? rows : kPanel, width_, DType::i32),
          scratch.matrix(kStrip, width_, DType::i32),
          scratch.matrix(1, width_),
          scratch.take<float>(rows),
          scratch.take<float>(width_),
          scratch.take<float>(std::max({run_, rows, width_}))};
}

Int8Gemm::Block Int8Gemm::block_at(int64_t task, Range run, int64_t index) const {
  const Range cols = tiling_.cols(task), own = part_of(cols.size(), index / parts_, blocks_in(task) / parts_, kPanel);
  const int64_t first = std::min(index % parts_ * deepest_part(), run.size());
  return {tiling_.rows(task),
          {cols.begin + own.begin, cols.begin + own.end},
          run,
          {first, std::min(first + deepest_part(), run.size())},
          index == 0};
}

void Int8Gemm::run(int64_t task, const Buffers& buffers, const Int8Gemm& owner, int64_t then) const {
  const Range rows = tiling_.rows(task);
  const int64_t blocks = blocks_in(task);
  if (rows.size() == 0 || blocks == 0) return;
  for (int64_t begin = 0; begin == 0 || begin < depth_; begin += run_) {
    const Range run{begin, std::min(begin + run_, depth_)};
    if (options_.transpose_a) {
      quantize_columns(block_of(args_.a, unpadded(run), rows), Side::left, buffers.left, buffers.left_scales,
                       buffers.temporary);
    } else if (!options_.transpose_b) {
      for (int64_t i = 0; i < run.size(); ++i) buffers.temporary[i] = scale_of_row(args_.b, run.begin + i);
    }
    for (int64_t index = 0; index < blocks; ++index) {
      const Block block = block_at(task, run, index);
      if (block.depth.size() == 0 && index % parts_ > 0) continue;  // A short last run has empty parts.
      pack_right(block, buffers);
      const View next =
          index + 1 < blocks ? weight_ahead(task, run, index + 1) : owner.weight_ahead(then, {0, owner.run_}, 0);
      multiply_block(block, next, buffers);
    }
  }
}

View Int8Gemm::weight_ahead(int64_t task, Range run, int64_t index) const {
  if (options_.transpose_a || depth_ == 0 || task >= tasks() || index >= blocks_in(task)) return {};
  return weight_block(block_at(task, run, index));
}

View Int8Gemm::weight_block(const Block& block) const {
  const View& b = args_.b;
  const View steps{b.data, b.rows, b.cols / 2, b.stride / 2, DType::i32};
  const auto in_steps = [](Range codes) { return Range{steps_of(codes.begin), steps_of(codes.end)}; };
  const Range depth{block.run.begin + block.depth.begin, block.run.begin + block.depth.end};
  return options_.transpose_b ? block_of(steps, block.cols, in_steps(depth))
                              : block_of(steps, depth, in_steps(block.cols));
}

void Int8Gemm::pack_right(const Block& block, const Buffers& buffers) const {
  const Range cols = block.cols;
  if (options_.transpose_a) {
    quantize_columns(block_of(args_.b, unpadded(block.run), cols), Side::right, buffers.right, buffers.right_scales,
                     buffers.temporary);
  } else if (const View codes = weight_block(block); options_.transpose_b) {
    pack_rows(codes, buffers.right);
    for (int64_t i = 0; i < cols.size(); ++i) buffers.right_scales[i] = scale_of_row(args_.b, cols.begin + i);
  } else {
    pack_code_columns(address_of(codes, 0, 0), codes.rows, summed_cols(block), codes.stride * kStepBytes,
                      buffers.right);
    std::fill_n(buffers.right_scales, summed_cols(block), 1.0F);
  }
  multiply(zero_codes(), buffers.right, steps_of(block.depth.size()),
           accumulating(block_of(buffers.offsets, {0, 1}, {0, summed_cols(block)}), block.depth.begin > 0));
}

void Int8Gemm::multiply_block(const Block& block, const View& next_right, const Buffers& buffers) const {
  const Range rows = block.rows;
  const bool stores = block.depth.end == block.run.size();
  const bool rounds_rows = block.is_leftmost && !options_.transpose_a;
  View bias = args_.bias && block.run.begin == 0 ? load(columns_of(args_.bias, block.cols), buffers.bias) : View{};
  bias.stride = 0;
  const Range features = unpadded(block.run);
  const int64_t height = lines_at_once();
  const auto sums_of = [&](Range strip) {
    const int64_t start = parts_ > 1 ? strip.begin - rows.begin : 0;
    return accumulating(block_of(buffers.sums, {start, start + strip.size()}, {0, summed_cols(block)}),
                        block.depth.begin > 0);
  };

  for_pieces(rows, height, [&](Range strip) {
    const Range next{strip.end, std::min(strip.end + height, rows.end)};
    const int64_t line = strip.begin - rows.begin;
    const Factor left = buffers.left.after_lines(line).after_depth(steps_of(block.depth.begin));
    Lookahead lookahead;
    if (stores) lookahead.add_output(block_of(args_.out, strip, block.cols));
    if (rounds_rows) {
      const View source = block_of(args_.a, strip, features);
      float* const scales = buffers.left_scales + line;
      options_.transpose_b
          ? quantize_mixed_rows(source, Side::left, left.data, left.line_stride, scales, buffers.temporary)
          : quantize_weighted_rows(source, buffers.temporary, left.data, left.line_stride, scales);
      lookahead.add(block_of(args_.a, next, features));
    } else if (!options_.transpose_a) {
      lookahead.add({left.data + height * left.line_stride, next.size(), steps_of(block.depth.size()),
                     left.line_stride / kStepBytes, DType::i32});
    } else if (line % kPanel == 0 && strip.begin + kPanel < rows.end) {
      lookahead.add({left.address(kPanel), 1, steps_of(block.depth.size()) * kPanel, 0, DType::i32});
    }
    if (parts_ > 1) lookahead.add(sums_of(next));
    lookahead.add(next_right, line / height, ceil_div(rows.size(), height));
    multiply(left, buffers.right, steps_of(block.depth.size()), sums_of(strip), lookahead.lines());
    if (stores) store_strip(block, strip, sums_of(strip), bias, buffers);
  });
}

void Int8Gemm::store_strip(const Block& block, Range strip, const View& sums, const View& bias,
                           const Buffers& buffers) const {
  const View values{sums.data, sums.rows, block.cols.size(), sums.stride};
  vectorized([&] {
    const float* const right_scales = buffers.right_scales;
    const uint32_t* const offsets = buffers.offsets.row<uint32_t>(0);
    for (int64_t row = 0; row < sums.rows; ++row) {
      float* const cells = values.row<float>(row);
      const float scale = buffers.left_scales[strip.begin - block.rows.begin + row];
      for_lanes(sums.cols, [=](int64_t i) {
        const auto sum = static_cast<int32_t>(__builtin_bit_cast(uint32_t, cells[i]) - offsets[i]);
        cells[i] = static_cast<float>(sum) * scale * right_scales[i];
      });
      if (mixes_result()) hadamard(cells, sums.cols);
    }
  });
  if (bias) store(accumulating(values), bias);
  store(accumulating(block_of(args_.out, strip, block.cols), args_.out.accumulate || block.run.begin > 0), values);
}

}  // namespace weft::detail::cpu
