#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <cstring>

#include "weft/kernels/cpu/panels.h"
#include "weft/kernels/cpu/simd.h"

namespace weft::cpu {
namespace {

/// A tile of the product, kept in registers, is kRows lines of the left factor by up to three vectors of the right.
template <int kVectorLanes, int kTileRows>
struct FloatTile {
  static constexpr int kLanes = kVectorLanes;
  static constexpr int kRows = kTileRows;
  using Vector [[gnu::vector_size(kLanes * kStepBytes)]] = float;

  static void add_product(Vector& sum, float left, const Vector& right) { sum += left * right; }
};

#ifdef __x86_64__
using BaselineTile = FloatTile<8, 4>;

struct PairTile : FloatTile<16, 8> {
  [[WEFT_AVX512_BF16]] static void add_product(Vector& sum, float left, const Vector& right) {
    sum = _mm512_dpbf16_ps(sum, (__m512bh)right, (__m512bh)_mm512_set1_ps(left));
  }
};
#else
using BaselineTile = FloatTile<4, 8>;
#endif

template <class Tile, int kVectors>
void multiply_tile(Factor left, Factor right, int64_t first_line, int64_t steps, View out) {
  using Vector = typename Tile::Vector;
  const std::byte* columns[kVectors];
#pragma GCC unroll 3
  for (int j = 0; j < kVectors; ++j) columns[j] = right.address(first_line + j * Tile::kLanes);

  Vector sums[Tile::kRows][kVectors] = {};
  for (int64_t step = 0; step < steps; ++step, left.data += left.step_stride) {
    Vector b[kVectors];
#pragma GCC unroll 3
    for (int j = 0; j < kVectors; ++j) std::memcpy(&b[j], columns[j] + step * kCacheLine, sizeof(Vector));
#pragma GCC unroll 8
    for (int i = 0; i < Tile::kRows; ++i) {
      float a;
      std::memcpy(&a, left.data + i * left.line_stride, sizeof a);
#pragma GCC unroll 3
      for (int j = 0; j < kVectors; ++j) Tile::add_product(sums[i][j], a, b[j]);
    }
  }

#pragma GCC unroll 8
  for (int i = 0; i < Tile::kRows; ++i) {
#pragma GCC unroll 3
    for (int j = 0; j < kVectors; ++j) {
      float* const to = out.row<float>(i) + first_line + j * Tile::kLanes;
      Vector sum = sums[i][j];
      if (out.accumulate) {
        Vector old;
        std::memcpy(&old, to, sizeof old);
        sum += old;
      }
      std::memcpy(to, &sum, sizeof sum);
    }
  }
}

template <class Tile>
void multiply_tiles(Factor left, Factor right, int64_t steps, View out) {
  const int64_t vectors = ceil_div<int64_t>(out.cols, Tile::kLanes);
  for (int64_t row = 0; row < out.rows; row += Tile::kRows) {
    const Factor strip = left.after_lines(row);
    const View rows = rows_of(out, {row, row + Tile::kRows});
    for (int64_t done = 0; done < vectors;) {
      const int64_t rest = vectors - done;
      // A single vector can't keep the multipliers busy, so four go as two and two.
      if (rest == 1) {
        multiply_tile<Tile, 1>(strip, right, done * Tile::kLanes, steps, rows);
        done += 1;
      } else if (rest == 2 || rest == 4) {
        multiply_tile<Tile, 2>(strip, right, done * Tile::kLanes, steps, rows);
        done += 2;
      } else {
        multiply_tile<Tile, 3>(strip, right, done * Tile::kLanes, steps, rows);
        done += 3;
      }
    }
  }
}

}  // namespace

DType factor_type(DType dtype) { return isa() == Isa::avx512_bf16 ? dtype : DType::f32; }

void multiply(const Factor& left, const Factor& right, int64_t depth, const View& out) {
  const int64_t steps = steps_in(depth, right.dtype);
#ifdef __x86_64__
  if (right.dtype == DType::bf16) return on_avx512_bf16([&] { multiply_tiles<PairTile>(left, right, steps, out); });
  if (isa() != Isa::baseline) return on_avx512([&] { multiply_tiles<FloatTile<16, 8>>(left, right, steps, out); });
#endif
  on_baseline([&] { multiply_tiles<BaselineTile>(left, right, steps, out); });
}

}  // namespace weft::cpu
