#pragma once

#include <algorithm>
#include <array>
#include <initializer_list>

#include "weft/kernels/cuda/pack.cuh"

// Typed access to rows. The functions of pack.cuh test a View's type and alignment at each access, and those branches
// make each load wait for the last. Here the host tests them once, and picks the kernel's instance for a Vector type.

namespace weft::detail::cuda {

constexpr size_t kVectorBytes = 16;

/// `Width` neighbouring elements as they lie in memory. A row is a whole number of them.
template <class T, int Width>
struct alignas(least(sizeof(T) * Width, kVectorBytes)) Vector {
  using Element = T;
  using Floats = Vector<float, Width>;
  using Word = std::conditional_t<sizeof(T) * Width == 2, uint16_t, uint32_t>;
  static constexpr int kWidth = Width;
  /// How many of a row's vectors a thread loads at once.
  static constexpr int kBatch = Width == 1 ? 8 : 4;

  Word word[sizeof(T) * Width / sizeof(Word)];

  __device__ float operator[](int i) const {
    if constexpr (std::is_same_v<T, float>) {
      return __uint_as_float(word[i]);
    } else {
      return __uint_as_float(i % 2 == 0 ? uint32_t{word[i / 2]} << 16 : word[i / 2] & 0xffff0000U);
    }
  }

  /// The vector of function(0), function(1) and so on, rounded to its type.
  template <class Function>
  __device__ static Vector of(Function function) {
    Vector result;
    if constexpr (std::is_same_v<T, float>) {
#pragma unroll
      for (int i = 0; i < Width; ++i) result.word[i] = __float_as_uint(function(i));
    } else {
#pragma unroll
      for (int i = 0; i < Width; i += 2) {
        result.word[i / 2] = static_cast<Word>(ptx::pack_bfloat16(function(i), Width > 1 ? function(i + 1) : 0.0F));
      }
    }
    return result;
  }
};

/// Calls body(0) to body(Count - 1), unrolled, so that the arrays which it indexes stay in registers.
template <int Count, class Body>
__device__ void unrolled(Body body) {
#pragma unroll
  for (int i = 0; i < Count; ++i) body(i);
}

/// A thread's share of a piece of a row: vectors `first`, `first + blockDim.x` and so on.
template <class V>
using Batch = std::array<V, V::kBatch>;

__device__ inline int batch_index(int first, int k) { return first + k * static_cast<int>(blockDim.x); }

/// The number of vectors in a piece, which is a batch for each of blockDim.x threads.
template <class V>
__device__ int piece_size() {
  return batch_index(0, V::kBatch);
}

/// Calls body(k, i) for element i of each vector k of a batch.
template <class V, class Body>
__device__ void for_elements(Body body) {
  unrolled<V::kBatch>([&](int k) { unrolled<V::kWidth>([&](int i) { body(k, i); }); });
}

/// The batch whose elements are function(k, i).
template <class V, class Function>
__device__ Batch<V> make_batch(Function function) {
  Batch<V> batch;
  unrolled<V::kBatch>([&](int k) { batch[k] = V::of([&](int i) { return function(k, i); }); });
  return batch;
}

/// `count` vectors in memory. Past them, a load gives `fill` and a store does nothing.
template <class V>
struct Row {
  V* data;
  int count;

  __device__ V load(unsigned index, V fill = {}) const {
    if (index < static_cast<unsigned>(count)) fill = data[index];
    return fill;
  }
  __device__ void store(unsigned index, const V& vector) const {
    if (index < static_cast<unsigned>(count)) data[index] = vector;
  }

  __device__ Batch<V> load_batch(int first, V fill = {}) const {
    Batch<V> batch;
    unrolled<V::kBatch>([&](int k) { batch[k] = load(batch_index(first, k), fill); });
    return batch;
  }
  __device__ void store_batch(int first, const Batch<V>& batch) const {
    unrolled<V::kBatch>([&](int k) { store(batch_index(first, k), batch[k]); });
  }

  /// The same row if `condition` holds, and otherwise an empty one.
  __device__ Row only_if(bool condition) const { return {data, condition ? count : 0}; }
};

/// `count` vectors from a row of `view`, after the first `skipped`.
template <class V>
__device__ Row<V> row_of(const View& view, int64_t row, int count, int64_t skipped = 0) {
  auto* const first = static_cast<typename V::Element*>(view.data) + (row * view.stride + skipped * V::kWidth);
  return {reinterpret_cast<V*>(first), count};
}

/// Whether runs of `width` elements in these views start and end on the boundaries of 16-byte vectors.
inline bool fills_vectors(int64_t width, std::initializer_list<View> views) {
  return std::all_of(views.begin(), views.end(), [&](const View& view) {
    return !view || (is_aligned(view) && width * size_of(view.dtype) % kVectorBytes == 0);
  });
}

/// Calls body(V{}), where V holds 16 bytes of a float type if `wide`, and otherwise one element.
template <class Body>
void with_vector(DType dtype, bool wide, Body body) {
  with_float_type(dtype, [&](auto element) {
    using T = decltype(element);
    wide ? body(Vector<T, 16 / sizeof(T)>{}) : body(Vector<T, 1>{});
  });
}

}  // namespace weft::detail::cuda
