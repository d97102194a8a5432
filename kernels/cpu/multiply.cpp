#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <bit>
#include <cstring>

#include "weft/kernels/cpu/panels.h"
#include "weft/kernels/cpu/simd.h"

namespace weft::detail::cpu {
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

/// A product, and how far it has got.
struct Progress {
  Factor left;  ///< From the tile's first row on, like `out`.
  Factor right;
  View out;
  int64_t steps;
  int64_t col;
  Addresses upcoming;
  int64_t pause_mask;  ///< A step prefetches if its offset has none of these bits.
};

template <class Tile, int kVectors>
void multiply_tile(Progress& at) {
  using Vector = typename Tile::Vector;
  const std::byte* columns[kVectors];
#pragma GCC unroll 3
  for (int j = 0; j < kVectors; ++j) columns[j] = at.right.address(at.col + j * Tile::kLanes);

  Vector sums[Tile::kRows][kVectors] = {};
  const auto for_sums = [&](auto body) {
    float* row = at.out.row<float>(0) + at.col;
    const int64_t stride = at.out.stride;
#pragma GCC unroll 8
    for (int i = 0; i < Tile::kRows; ++i, row += stride) {
#pragma GCC unroll 3
      for (int j = 0; j < kVectors; ++j) body(sums[i][j], row + j * Tile::kLanes);
    }
  };
  if (at.out.accumulate) for_sums([](Vector& sum, const float* out) { std::memcpy(&sum, out, sizeof sum); });

  const std::byte* left = at.left.data;
  auto upcoming = at.upcoming.begin();
  for (int64_t offset = 0; offset < at.steps * kCacheLine; offset += kCacheLine, left += at.left.step_stride) {
    if ((offset & at.pause_mask) == 0 && upcoming != at.upcoming.end()) __builtin_prefetch(*upcoming++, 0, 2);
    Vector b[kVectors];
#pragma GCC unroll 3
    for (int j = 0; j < kVectors; ++j) std::memcpy(&b[j], columns[j] + offset, sizeof(Vector));
#pragma GCC unroll 8
    for (int i = 0; i < Tile::kRows; ++i) {
      float a;
      std::memcpy(&a, left + i * at.left.line_stride, sizeof a);
#pragma GCC unroll 3
      for (int j = 0; j < kVectors; ++j) Tile::add_product(sums[i][j], a, b[j]);
    }
  }

  for_sums([](const Vector& sum, float* out) { std::memcpy(out, &sum, sizeof sum); });
  at.upcoming = {upcoming, at.upcoming.end()};
  at.col += kVectors * Tile::kLanes;
}

/// `call` runs its argument with the tile's instructions. A function for each tile keeps its addresses in registers.
template <class Tile, class Call>
void multiply_tiles(Progress at, Call call) {
  const Factor left = at.left;
  const View out = at.out;
  for (int64_t row = 0; row < out.rows; row += Tile::kRows) {
    at.left.data = left.address(row);
    at.out.data = out.row<float>(row);
    for (at.col = 0; at.col < out.cols;) {
      // A single vector can't keep the multipliers busy, so four go as two and two.
      switch (ceil_div<int64_t>(out.cols - at.col, Tile::kLanes)) {
        case 1: call([&] { multiply_tile<Tile, 1>(at); }); break;
        case 2:
        case 4: call([&] { multiply_tile<Tile, 2>(at); }); break;
        default: call([&] { multiply_tile<Tile, 3>(at); });
      }
    }
  }
}

}  // namespace

DType factor_type(DType dtype) { return isa() == Isa::avx512_bf16 ? dtype : DType::f32; }

void multiply(const Factor& left, const Factor& right, int64_t depth, const View& out, Addresses upcoming) {
  Progress start{left, right, out, steps_in(depth, right.dtype), 0, upcoming, 0};
  if (!upcoming.empty()) {
    // In a burst, prefetches would hold up the tiles' own loads from the L2 cache.
    const uint64_t steps = start.steps * ceil_div(out.rows, kStrip) * ceil_div(out.cols, 3 * kPanel);
    const auto interval = static_cast<int64_t>(std::bit_floor(std::clamp<uint64_t>(steps / upcoming.size(), 1, 8)));
    start.pause_mask = (interval - 1) * kCacheLine;
  }
#ifdef __x86_64__
  if (right.dtype == DType::bf16) return multiply_tiles<PairTile>(start, [](auto tile) { on_avx512_bf16(tile); });
  if (isa() != Isa::baseline) return multiply_tiles<FloatTile<16, 8>>(start, [](auto tile) { on_avx512(tile); });
#endif
  multiply_tiles<BaselineTile>(start, [](auto tile) { on_baseline(tile); });
}

}  // namespace weft::detail::cpu
