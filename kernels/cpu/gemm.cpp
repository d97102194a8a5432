#include "weft/kernels/cpu/gemm.h"

#include <unistd.h>

#include "weft/kernels/cpu/cpu_kernels.h"
#include "weft/kernels/cpu/int8_gemm.h"
#include "weft/kernels/cpu/lookahead.h"
#include "weft/kernels/cpu/tiling.h"

// A task packs a block of the right factor into the L2 cache, and passes the left factor over it strip by strip.
// Whatever will be needed next is fetched during the multiplications, which would leave the memory bus idle.

namespace weft::detail::cpu {
namespace {

constexpr int64_t kBand = 64;  ///< Rows of the left factor that are packed at once.
constexpr int64_t kWidestBlock = 1024;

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
    View bias;
  };

  Gemm(const GemmOperands<>& args, GemmOptions options, int threads)
      : left_{args.a, !options.transpose_a},
        right_{args.b, options.transpose_b},
        bias_(args.bias),
        out_(args.out),
        dtype_(factor_type(args.a.dtype)),
        depth_parts_(std::max<int64_t>(1, ceil_div(steps_in(left_.depth(), dtype_), most_steps()))),
        tiling_(out_, left_.depth(), 2048, block_width(steps_in(deepest(), dtype_)), threads) {}

  int64_t tasks() const { return tiling_.tasks(); }

  Buffers lay_out(Scratch& scratch) const {
    const int64_t cols = tiling_.widest();
    return {Factor::packed(scratch, kBand, deepest(), dtype_), Factor::packed(scratch, cols, deepest(), dtype_),
            scratch.matrix(keeps_sums() ? tiling_.tallest() : strip_, cols), scratch.matrix(1, cols)};
  }

  /// Meanwhile it fetches the start of the thread's next task, which is `then` of `owner`.
  void run(int64_t task, const Buffers& buffers, const Gemm& owner, int64_t then) const {
    for (int64_t part = 0; part + 1 < depth_parts_; ++part) {
      multiply_block(block_at(task, part), *this, block_at(task, part + 1), buffers);
    }
    multiply_block(block_at(task, depth_parts_ - 1), owner, owner.block_at(then, 0), buffers);
  }
  /// A thread of the pool takes consecutive tasks.
  void run(int64_t task, const Buffers& buffers) const { run(task, buffers, *this, task + 1); }

 private:
  static constexpr int64_t kDepthGrain = 2 * kPanel;

  struct Block {
    Range rows;
    Range cols;
    Range depth;

    /// Up to `count` of its rows.
    Range rows_from(int64_t first, int64_t count) const { return {first, std::min(rows.end, first + count)}; }
  };

  /// The depth of a block. A left factor that must be packed for each block is better off with shallow and wide ones.
  int64_t most_steps() const { return reads_in_place() ? 512 : 256; }
  int64_t deepest() const { return round_up(ceil_div(left_.depth(), depth_parts_), kDepthGrain); }
  bool reads_in_place() const { return left_.lines_are_rows && left_.view.dtype == dtype_; }
  /// Whether sums over part of the depth wait in scratch memory, because `out` would round them.
  bool keeps_sums() const { return depth_parts_ > 1 && out_.dtype != DType::f32; }

  Block block_at(int64_t task, int64_t part) const {
    if (task >= tasks()) return {};
    return {tiling_.rows(task), tiling_.cols(task), part_of(left_.depth(), part, depth_parts_, kDepthGrain)};
  }

  Factor left_factor(Range rows, Range depth, const Factor& buffer) const {
    if (reads_in_place() && rows.size() % kStrip == 0 && depth.size() % 2 == 0) {
      return Factor::in_place(left_.block(rows, depth));
    }
    if (left_.lines_are_rows && left_.view.dtype != dtype_ && rows.size() % kStrip == 0) {
      // Rows that need only be widened can stay rows, which saves transposing them.
      return Factor::in_place(load(left_.block(rows, depth), {buffer.data, rows.size(), depth.size(), depth.size()}));
    }
    left_.pack(rows, depth, buffer);
    return buffer;
  }

  /// `next` is a block of `owner`.
  void multiply_block(const Block& block, const Gemm& owner, const Block& next, const Buffers& buffers) const {
    const bool first = block.depth.begin == 0;
    const bool stores = !keeps_sums() || block.depth.end == left_.depth();
    const View out = accumulating(columns_of(out_, block.cols), out_.accumulate || (!keeps_sums() && !first));
    View bias = bias_ && first ? load(columns_of(bias_, block.cols), buffers.bias) : View{};
    bias.stride = 0;
    const auto sums_of = [&](Range strip) {
      const int64_t start = keeps_sums() ? strip.begin - block.rows.begin : 0;
      return accumulating(block_of(buffers.sums, {start, start + strip.size()}, {0, out.cols}), keeps_sums() && !first);
    };

    // Tiles can round their own sums, if nothing more is to be added to them.
    const bool tiles_store = out.dtype == DType::f32 || (out.dtype == dtype_ && !keeps_sums() && !bias);
    // A single panel leaves no time for prefetches, and the processor follows a strip's rows by itself.
    const bool fetches_left = out.cols > kPanel || !reads_in_place();

    right_.pack(block.cols, block.depth, buffers.right);
    const View next_right = owner.right_.block(next.cols, next.depth);
    for_pieces(block.rows, kBand, [&](Range band) {
      const Factor left = left_factor(band, block.depth, buffers.left);
      const View next_left = band.end < block.rows.end
                                 ? left_.block(block.rows_from(band.end, kBand), block.depth)
                                 : owner.left_.block(next.rows_from(next.rows.begin, kBand), next.depth);
      for_pieces(band, strip_, [&](Range strip) {
        const Range next_strip = block.rows_from(strip.end, strip_);
        Lookahead lookahead;
        if (stores) lookahead.add_output(rows_of(out, next_strip));
        if (keeps_sums()) lookahead.add(sums_of(next_strip));
        if (fetches_left) lookahead.add(next_left, (strip.begin - band.begin) / strip_, ceil_div(band.size(), strip_));
        lookahead.add(next_right, (strip.begin - block.rows.begin) / strip_, ceil_div(block.rows.size(), strip_));

        const bool direct = tiles_store && strip.size() % kStrip == 0 && out.cols % kPanel == 0;
        const View sums = direct ? rows_of(out, strip) : sums_of(strip);
        multiply(left.after_lines(strip.begin - band.begin), buffers.right, block.depth.size(), sums,
                 lookahead.lines());
        if (bias) store(accumulating(sums), bias);
        if (stores && !direct) store(rows_of(out, strip), sums);
      });
    });
  }

  GemmOperand left_;
  GemmOperand right_;
  View bias_;
  View out_;
  DType dtype_;
  int64_t strip_ = lines_at_once();
  int64_t depth_parts_;
  Tiling tiling_;
};

template <class Body>
void with_plan(const GemmOperands<>& args, GemmOptions options, int threads, const Body& body) {
  options.quantized ? body(Int8Gemm(args, options, threads)) : body(Gemm(args, options, threads));
}

/// Rounds the rows that matter up to one of a few sizes. It makes room for them all, so that no later count allocates.
int64_t rows_to_multiply(Workers& workers, const GemmOperands<>& args, GemmOptions options) {
  constexpr int64_t kSizes = 16;
  const int64_t all = args.a.rows, grain = round_up(std::max<int64_t>(ceil_div(all, kSizes), 1), kStrip);
  for (int64_t rows = options.transpose_a ? 0 : grain; rows < all + grain; rows += grain) {
    const Gemm part(first_rows_of(args, options, std::min(rows, all)), options, workers.threads());
    workers.make_room([&](Scratch& scratch) { return part.lay_out(scratch); });
  }
  return std::min(round_up(rows_that_matter(all, args.live_rows.row<int32_t>(0), options.first_row), grain), all);
}

}  // namespace

int64_t block_width(int64_t steps) {
  static const int64_t bytes = std::clamp<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE) / 2, 256 << 10, 1 << 20);
  return std::min<int64_t>(bytes / (std::max<int64_t>(steps, 1) * kCacheLine) * kPanel, kWidestBlock);
}

int64_t SharedGemm::scratch_bytes() const {
  Scratch measure;
  with_plan(args, options, shares, [&](const auto& gemm) { gemm.lay_out(measure); });
  return measure.used();
}

void SharedGemm::run(Scratch scratch, const std::optional<SharedGemm>& next) const {
  with_plan(args, options, shares, [&]<class Plan>(const Plan& gemm) {
    const Plan following = next ? Plan(next->args, next->options, next->shares) : gemm;
    const auto buffers = gemm.lay_out(scratch);
    const Range tasks = part_of(gemm.tasks(), share, shares);
    const int64_t then = next ? part_of(following.tasks(), next->share, next->shares).begin : gemm.tasks();
    for (int64_t task = tasks.begin; task < tasks.end; ++task) {
      task + 1 < tasks.end ? gemm.run(task, buffers) : gemm.run(task, buffers, following, then);
    }
  });
}

void CpuKernels::gemm(const GemmOperands<>& args, GemmOptions options) {
  if (args.out.size() == 0) return;
  if (args.live_rows) {
    const int64_t rows = rows_to_multiply(workers_, args, options);
    if (rows > 0 || !args.out.accumulate || args.bias) gemm(first_rows_of(args, options, rows), options);
    return;
  }
  if (library_gemm_ && !options.quantized &&
      library_gemm_->run(workers_, args.a, args.b, args.bias, args.out, options)) {
    return;
  }
  with_plan(args, options, workers_.threads(), [&](const auto& gemm) {
    workers_.run(
        gemm.tasks(), [&](Scratch& scratch) { return gemm.lay_out(scratch); },
        [&](int64_t task, const auto& buffers) { gemm.run(task, buffers); });
  });
}

}  // namespace weft::detail::cpu
