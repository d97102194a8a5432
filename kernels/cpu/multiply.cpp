#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <bit>
#include <cstring>

#include "weft/kernels/cpu/panels.h"
#include "weft/kernels/cpu/simd.h"

namespace weft::detail::cpu {
namespace {

/// A tile of the product, kept in registers, is kRows lines of the left factor by up to kMostVectors of the right.
template <int kVectorLanes, int kTileRows, int kTileVectors = 3>
struct FloatTile {
  static constexpr int kLanes = kVectorLanes;
  static constexpr int kRows = kTileRows;
  static constexpr int kMostVectors = kTileVectors;
  /// Whether a product takes so long that a tile of one vector has too few sums to keep the multipliers busy.
  static constexpr bool kLongLatency = false;
  using Vector [[gnu::vector_size(kLanes * kStepBytes)]] = float;
  /// A Vector among the floats of a matrix. With memcpy in its place, GCC passes the sums through the stack.
  struct [[gnu::packed, gnu::may_alias]] Stored {
    Vector values;
  };
  using Element = float;  ///< Of the product in memory.

  static void add_product(Vector& sum, float left, const Vector& right) { sum += left * right; }
  static void load(Vector& sum, const Element* from) { sum = reinterpret_cast<const Stored*>(from)->values; }
  static void store(const Vector& sum, Element* to) { reinterpret_cast<Stored*>(to)->values = sum; }
};

#ifdef __x86_64__
struct PairTile : FloatTile<16, 8> {
  static constexpr bool kLongLatency = true;

  [[WEFT_AVX512_BF16]] static void add_product(Vector& sum, float left, const Vector& right) {
    sum = _mm512_dpbf16_ps(sum, (__m512bh)right, (__m512bh)_mm512_set1_ps(left));
  }
};

struct RoundedPairTile : PairTile {
  using Element = BFloat16;

  [[WEFT_AVX512_BF16]] static void load(Vector& sum, const Element* from) {
    sum = (Vector)((__v16su)_mm512_maskz_cvtepu16_epi32(0xffff, _mm256_loadu_epi16(from)) << 16);
  }
  [[WEFT_AVX512_BF16]] static void store(const Vector& sum, Element* to) {
    _mm256_storeu_epi16(to, (__m256i)_mm512_cvtneps_pbh(sum));
  }
};

// The floats of these two only carry the bits of integers.

struct ByteTile : FloatTile<16, 8> {
  [[WEFT_AVX512_VNNI]] static void add_product(Vector& sum, float left, const Vector& right) {
    sum = (Vector)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)_mm512_set1_ps(left), (__m512i)right);
  }
};

struct NarrowByteTile : FloatTile<8, 4> {
  [[WEFT_AVX_VNNI]] static void add_product(Vector& sum, float left, const Vector& right) {
    sum = (Vector)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)_mm256_set1_ps(left), (__m256i)right);
  }
};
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
  using Element = typename Tile::Element;
  const std::byte* columns[kVectors];
#pragma GCC unroll 3
  for (int j = 0; j < kVectors; ++j) {
    // This is Factor::address for a packed factor, in the few instructions that a shallow product can spare.
    const uint64_t col = at.col + j * Tile::kLanes, lane = Tile::kLanes == kPanel ? 0 : col % kPanel;
    columns[j] = at.right.data + col / kPanel * at.right.panel_stride + lane * kStepBytes;
  }

  Vector sums[Tile::kRows][kVectors] = {};
  const auto for_sums = [&](auto body) {
    Element* row = at.out.row<Element>(0) + at.col;
    const int64_t stride = at.out.stride;
#pragma GCC unroll 8
    for (int i = 0; i < Tile::kRows; ++i, row += stride) {
#pragma GCC unroll 3
      for (int j = 0; j < kVectors; ++j) body(sums[i][j], row + j * Tile::kLanes);
    }
  };
  if (at.out.accumulate) for_sums([](Vector& sum, const Element* from) { Tile::load(sum, from); });

  const std::byte* left = at.left.data;
  Addresses upcoming = at.upcoming;
  const int64_t end = at.steps * kCacheLine;
  const auto add_step = [&](Vector(&to)[Tile::kRows][kVectors], int64_t offset) {
    if ((offset & at.pause_mask) == 0) upcoming.fetch_one();
    Vector b[kVectors];
#pragma GCC unroll 3
    for (int j = 0; j < kVectors; ++j) std::memcpy(&b[j], columns[j] + offset, sizeof(Vector));
#pragma GCC unroll 8
    for (int i = 0; i < Tile::kRows; ++i) {
      float a;
      std::memcpy(&a, left + i * at.left.line_stride, sizeof a);
#pragma GCC unroll 3
      for (int j = 0; j < kVectors; ++j) Tile::add_product(to[i][j], a, b[j]);
    }
    left += at.left.step_stride;
  };
  int64_t offset = 0;
  if constexpr (kVectors == 1 && Tile::kLongLatency) {
    Vector odd_steps[Tile::kRows][1] = {};
    for (; offset + kCacheLine < end; offset += 2 * kCacheLine) {
      add_step(sums, offset);
      add_step(odd_steps, offset + kCacheLine);
    }
#pragma GCC unroll 8
    for (int i = 0; i < Tile::kRows; ++i) sums[i][0] += odd_steps[i][0];
  }
  for (; offset < end; offset += kCacheLine) add_step(sums, offset);

  at.upcoming.next = upcoming.next;
  for_sums([](const Vector& sum, Element* to) { Tile::store(sum, to); });
  at.col += kVectors * Tile::kLanes;
}

/// Multiplies one row of tiles. `call` runs its argument with the tile's instructions. A function for each tile keeps
/// its addresses in registers.
template <class Tile, class Call>
void multiply_row(Progress& at, Call call) {
  for (at.col = 0; at.col < at.out.cols;) {
    // A single vector can't keep the multipliers busy, so four go as two and two.
    const int64_t vectors = ceil_div<int64_t>(at.out.cols - at.col, Tile::kLanes);
    if (vectors == 1) {
      call([&] { multiply_tile<Tile, 1>(at); });
    } else if (vectors == 2 || vectors == 4) {
      call([&] { multiply_tile<Tile, 2>(at); });
    } else {
      call([&] { multiply_tile<Tile, Tile::kMostVectors>(at); });
    }
  }
  at.left.data += Tile::kRows * at.left.line_stride;
  at.out.data = at.out.row<typename Tile::Element>(Tile::kRows);
}

/// Calls body(rows) for each panel of the left factor, with `at` on its first row.
template <class Body>
void for_left_panels(Progress& at, const Body& body) {
  const Factor left = at.left;
  for_pieces({0, at.out.rows}, kPanel, [&](Range rows) {
    at.left.data = left.address(rows.begin);
    body(rows.size());
  });
}

template <class Tile, class Call>
void multiply_tiles(Progress& at, Call call) {
  for_left_panels(at, [&](int64_t rows) {
    for (; rows > 0; rows -= Tile::kRows) multiply_row<Tile>(at, call);
  });
}

#ifdef __x86_64__
/// Sixteen registers hold a tile of 4 by 24, which the L2 cache can hardly feed, or one of 6 by 16, which reads half as
/// many of its lines but doesn't divide a panel. So a panel takes two rows of the second and one of the first.
void multiply_with_avx2(Progress& at) {
  const auto call = [](auto tile) { on_baseline(tile); };
  for_left_panels(at, [&](int64_t rows) {
    if (rows > kStrip) {
      for (int i = 0; i < 2; ++i, rows -= 6) multiply_row<FloatTile<8, 6, 2>>(at, call);
    }
    for (; rows > 0; rows -= 4) multiply_row<FloatTile<8, 4>>(at, call);
  });
}
#endif

}  // namespace

DType factor_type(DType dtype) { return isa() == Isa::avx512_bf16 ? dtype : DType::f32; }

int64_t lines_at_once() { return isa() == Isa::baseline ? kPanel : kStrip; }

void multiply(const Factor& left, const Factor& right, int64_t depth, const View& out, Addresses upcoming) {
  Progress at{left, right, out, steps_in(depth, right.dtype), 0, upcoming, 0};
  if (const int64_t lines = upcoming.end - upcoming.next; lines > 0) {
    // In a burst, prefetches would hold up the tiles' own loads from the L2 cache.
    const int64_t narrower = isa() == Isa::baseline ? 4 : 1;
    const uint64_t steps = at.steps * ceil_div(out.rows, kStrip) * ceil_div(narrower * out.cols, 3 * kPanel);
    const auto interval = static_cast<int64_t>(std::bit_floor(std::clamp<uint64_t>(steps / lines, 1, 8)));
    at.pause_mask = (interval - 1) * kCacheLine;
  }
#ifdef __x86_64__
  if (right.dtype == DType::i32) {
    if (isa() == Isa::baseline) return multiply_tiles<NarrowByteTile>(at, [](auto tile) { on_avx_vnni(tile); });
    return multiply_tiles<ByteTile>(at, [](auto tile) { on_avx512_vnni(tile); });
  }
  if (out.dtype == DType::bf16) return multiply_tiles<RoundedPairTile>(at, [](auto tile) { on_avx512_bf16(tile); });
  if (right.dtype == DType::bf16) return multiply_tiles<PairTile>(at, [](auto tile) { on_avx512_bf16(tile); });
  if (isa() != Isa::baseline) return multiply_tiles<FloatTile<16, 8>>(at, [](auto tile) { on_avx512(tile); });
  multiply_with_avx2(at);
#else
  multiply_tiles<FloatTile<4, 8>>(at, [](auto tile) { on_baseline(tile); });
#endif
}

}  // namespace weft::detail::cpu
