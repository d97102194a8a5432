#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

namespace weft::detail::cpu {

template <class Word, int kLanes>
struct WordVector {
  using Type [[gnu::vector_size(kLanes * sizeof(Word))]] = Word;
};

/// Interleaves row i with row i + n/2, for each i. Doing so log2(n) times transposes n rows.
template <class Vector, size_t... Lane>
void interleave_halves(Vector* rows, std::index_sequence<Lane...> /*lanes*/) {
  constexpr size_t kLanes = sizeof...(Lane);
  Vector result[kLanes];
#pragma GCC unroll 8
  for (size_t i = 0; i < kLanes / 2; ++i) {
    const Vector& a = rows[i];
    const Vector& b = rows[i + kLanes / 2];
    result[2 * i] = __builtin_shufflevector(a, b, (Lane / 2 + Lane % 2 * kLanes)...);
    result[2 * i + 1] = __builtin_shufflevector(a, b, (kLanes / 2 + Lane / 2 + Lane % 2 * kLanes)...);
  }
#pragma GCC unroll 16
  for (size_t i = 0; i < kLanes; ++i) rows[i] = result[i];
}

/// Transposes kSide rows of as many Words, in registers of kLanes. The strides are in bytes.
template <class Word, int kSide, int kLanes>
void transpose_square(const std::byte* from, int64_t from_stride, std::byte* to, int64_t to_stride) {
  for (int64_t col = 0; col < kSide; col += kLanes) {
    for (int64_t row = 0; row < kSide; row += kLanes) {
      typename WordVector<Word, kLanes>::Type rows[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i)
        std::memcpy(&rows[i], from + (row + i) * from_stride + col * sizeof(Word), sizeof rows[i]);
#pragma GCC unroll 4
      for (int width = 1; width < kLanes; width *= 2) interleave_halves(rows, std::make_index_sequence<kLanes>{});
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i)
        std::memcpy(to + (col + i) * to_stride + row * sizeof(Word), &rows[i], sizeof rows[i]);
    }
  }
}

}  // namespace weft::detail::cpu
