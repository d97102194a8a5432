// The kernels that see more than two dimensions, through Strides.

#include <cstdlib>
#include <cstring>

#include "weft/kernels/cpu/cpu_kernels.h"
#include "weft/kernels/cpu/runs.h"
#include "weft/kernels/cpu/simd.h"
#include "weft/kernels/cpu/transpose.h"
#include "weft/kernels/dropout_mask.h"

namespace weft::detail::cpu {
namespace {

/// Fills the kSide rows of `out`, whose column c lies in one piece at from + c * step. Each square goes through a
/// buffer, because lines that are a power of two apart would evict each other from the cache before they were used up.
template <class Word, int64_t kSide>
void transpose_strip(const Word* from, int64_t step, const View& out) {
  alignas(kCacheLine) Word square[kSide][kSide];
  for_pieces({0, out.cols}, kSide, [&](Range cols) {
    for (int64_t c = 0; c < cols.size(); ++c) std::memcpy(square[c], from + (cols.begin + c) * step, sizeof square[c]);
    if (cols.size() == kSide) {
      return on_baseline([&] {
        transpose_square<Word, kSide, 16 / sizeof(Word)>(reinterpret_cast<const std::byte*>(square), sizeof square[0],
                                                         address_of(out, 0, cols.begin), out.stride * sizeof(Word));
      });
    }
    for (int64_t i = 0; i < kSide; ++i) {
      Word* const to = out.row<Word>(i) + cols.begin;
      for (int64_t c = 0; c < cols.size(); ++c) to[c] = square[c][i];
    }
  });
}

/// Goes by squares, so that a transpose uses the whole of each cache line that it reads.
template <class Word>
void gather_rows(const View& in, const View& out, const Strides& strides, Range part) {
  constexpr int64_t kSide = 32;
  const int64_t step = strides.col_stride;
  for_pieces(part, kSide, [&](Range rows) {
    const Word* starts[kSide];
    for (int64_t i = 0; i < rows.size(); ++i) starts[i] = in.row<Word>(0) + strides.row_start(rows.begin + i);
    if (step > 1 && strides.stride[0] == 1 && rows.begin % strides.extent[0] + kSide <= strides.extent[0] &&
        rows.size() == kSide) {
      return transpose_strip<Word, kSide>(starts[0], step, rows_of(out, rows));
    }
    for_pieces({0, out.cols}, step > 1 ? kSide : out.cols, [&](Range cols) {
      for (int64_t i = 0; i < rows.size(); ++i) {
        Word* const to = out.row<Word>(rows.begin + i);
        if (step == 1) {
          std::memcpy(to, starts[i], out.cols * sizeof(Word));
        } else {
          for (int64_t col = cols.begin; col < cols.end; ++col) to[col] = starts[i][col * step];
        }
      }
    });
  });
}

/// Masks up to kRun elements of one sample, from its element `first` on.
void apply_mask(const formulas::DropoutMask& shared, float sample_number, int64_t first, int64_t count,
                const float* from, float* to) {
  constexpr int64_t kBlock = formulas::DropoutMask::kBlock;
  vectorized([&] {
    // GCC vectorises the mask's choice of a factor only for a local copy, whose members it may always read.
    const formulas::DropoutMask mask = shared;
    uint32_t words[(kRun + kBlock) / 2];
    uint16_t halves[kRun + kBlock];
    const int64_t skipped = first % kBlock, first_block = first / kBlock, blocks = ceil_div(skipped + count, kBlock);
    for_lanes(blocks, [&](int64_t block) {
      const formulas::RandomBits bits = mask.bits(sample_number, first_block + block);
      for (int64_t i = 0; i < 4; ++i) words[4 * block + i] = bits.word[i];
    });
    std::memcpy(halves, words, blocks * sizeof(formulas::RandomBits));
    for_lanes(count, [&](int64_t i) { to[i] = from[i] * mask.factor(halves[skipped + i]); });
  });
}

}  // namespace

void CpuKernels::gather(const UnaryOperands<>& args, Strides strides) {
  if (args.out.size() == 0) return;
  workers_.split(args.out.rows, args.out.cols, [&](Range rows) {
    switch (args.out.dtype) {
      case DType::bf16: return gather_rows<uint16_t>(args.in, args.out, strides, rows);
      case DType::f32:
      case DType::i32: return gather_rows<uint32_t>(args.in, args.out, strides, rows);
    }
  });
}

void CpuKernels::dropout(const DropoutOperands<>& args, DropoutOptions options) {
  const formulas::DropoutMask mask(options, args.counter);
  const Runs runs(args.out);
  workers_.split(runs.count(), runs.length(), [&](Range part) {
    runs.for_each(part, [&](int64_t row, Range cols) {
      RunBuffer buffer;
      const float* const from = load(args.x, row, cols, buffer.values);
      float* const to = destination(args.out, row, cols, buffer.values);
      const int64_t start = options.whole.row_start(row) + cols.begin;
      for (int64_t done = 0, count = 0; done < cols.size(); done += count) {
        const auto [sample, place] = std::div(start + done, options.sample_size);
        count = std::min(cols.size() - done, options.sample_size - place);
        apply_mask(mask, args.samples.row<float>(0)[sample], place, count, from + done, to + done);
      }
      store(args.out, row, cols, to);
    });
  });
}

}  // namespace weft::detail::cpu
