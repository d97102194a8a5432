#pragma once

#include "weft/kernels/cuda/launch.cuh"

// How threads read and write Views: eight neighbours of a row at a time, in 16-byte accesses where the address allows.
// Columns past the end of a view read as zeros and are never written, so an absent view needs no special case.

namespace weft::detail::cuda {

constexpr int kPack = 8;

struct Pack {
  float value[kPack];
};

/// A pack as it lies in memory. In bf16 it takes the first four words.
struct PackBits {
  uint32_t word[kPack];
};

WEFT_HOST_DEVICE inline bool is_aligned(const void* address) { return reinterpret_cast<uintptr_t>(address) % 16 == 0; }

/// Whether every row starts on a 16-byte boundary.
WEFT_HOST_DEVICE inline bool is_aligned(const View& view) {
  return is_aligned(view.data) && view.stride * size_of(view.dtype) % 16 == 0;
}

WEFT_HOST_DEVICE inline void* address_of(const View& view, int64_t row, int64_t col) {
  return static_cast<char*>(view.data) + (row * view.stride + col) * size_of(view.dtype);
}

/// What `view` has of the given rectangle. If that is nothing, the result is absent.
WEFT_HOST_DEVICE inline View part_of(const View& view, int64_t row, int64_t col, int64_t rows, int64_t cols) {
  if (row >= view.rows || col >= view.cols) return {};
  return {address_of(view, row, col),
          least(rows, view.rows - row),
          least(cols, view.cols - col),
          view.stride,
          view.dtype,
          view.accumulate};
}

/// `fetch_whole` and `put_whole` are for eight elements at an aligned address.
__device__ inline PackBits fetch_whole(const void* source, DType dtype) {
  const uint4 low = static_cast<const uint4*>(source)[0];
  const uint4 high = dtype == DType::bf16 ? uint4{} : static_cast<const uint4*>(source)[1];
  return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

__device__ inline void put_whole(void* target, DType dtype, const PackBits& bits) {
  const auto& word = bits.word;
  static_cast<uint4*>(target)[0] = {word[0], word[1], word[2], word[3]};
  if (dtype != DType::bf16) static_cast<uint4*>(target)[1] = {word[4], word[5], word[6], word[7]};
}

__device__ inline PackBits fetch(const View& view, int64_t row, int64_t col) {
  PackBits bits{};
  if (col >= view.cols) return bits;
  const int count = least<int64_t>(view.cols - col, kPack);
  const void* source = address_of(view, row, col);
  if (count == kPack && is_aligned(source)) return fetch_whole(source, view.dtype);
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    if (i >= count) continue;
    if (view.dtype == DType::bf16) {
      bits.word[i / 2] |= uint32_t{static_cast<const uint16_t*>(source)[i]} << (i % 2 * 16);
    } else {
      bits.word[i] = static_cast<const uint32_t*>(source)[i];
    }
  }
  return bits;
}

__device__ inline void put(const View& view, int64_t row, int64_t col, const PackBits& bits) {
  if (col >= view.cols) return;
  const int count = least<int64_t>(view.cols - col, kPack);
  void* target = address_of(view, row, col);
  const auto& word = bits.word;
  if (count == kPack && is_aligned(target)) return put_whole(target, view.dtype, bits);
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    if (i >= count) continue;
    if (view.dtype == DType::bf16) {
      static_cast<uint16_t*>(target)[i] = static_cast<uint16_t>(word[i / 2] >> (i % 2 * 16));
    } else {
      static_cast<uint32_t*>(target)[i] = word[i];
    }
  }
}

/// `decode`, `encode`, `load` and `store` are for the two float types.
__device__ inline Pack decode(const PackBits& bits, DType dtype) {
  Pack pack;
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    const uint32_t widened = i % 2 == 0 ? bits.word[i / 2] << 16 : bits.word[i / 2] & 0xffff0000U;
    pack.value[i] = __uint_as_float(dtype == DType::bf16 ? widened : bits.word[i]);
  }
  return pack;
}

__device__ inline PackBits encode(const Pack& pack, DType dtype) {
  PackBits bits;
#pragma unroll
  for (int i = 0; i < kPack; ++i) bits.word[i] = __float_as_uint(pack.value[i]);
  if (dtype == DType::bf16) {
#pragma unroll
    for (int i = 0; i < kPack / 2; ++i) bits.word[i] = ptx::pack_bfloat16(pack.value[2 * i], pack.value[2 * i + 1]);
  }
  return bits;
}

/// The pack of function(0) to function(7).
template <class Function>
__device__ Pack make_pack(Function function) {
  Pack pack;
#pragma unroll
  for (int i = 0; i < kPack; ++i) pack.value[i] = function(i);
  return pack;
}

__device__ inline Pack operator+(const Pack& a, const Pack& b) {
  return make_pack([&](int i) { return a.value[i] + b.value[i]; });
}

__device__ inline Pack operator*(const Pack& a, const Pack& b) {
  return make_pack([&](int i) { return a.value[i] * b.value[i]; });
}

__device__ inline float sum_of(const Pack& pack) {
  const auto& v = pack.value;
  return ((v[0] + v[1]) + (v[2] + v[3])) + ((v[4] + v[5]) + (v[6] + v[7]));
}

__device__ inline Pack load(const View& view, int64_t row, int64_t col) {
  return decode(fetch(view, row, col), view.dtype);
}

template <int Count>
struct Packs {
  Pack pack[Count];

  __device__ float operator()(int which, int i) const { return pack[which].value[i]; }
};

/// Honours View::accumulate.
__device__ inline void store(const View& view, int64_t row, int64_t col, const Pack& pack) {
  put(view, row, col, encode(view.accumulate ? pack + load(view, row, col) : pack, view.dtype));
}

__device__ inline float load_one(const View& view, int64_t row, int64_t col) {
  return view.dtype == DType::bf16 ? to_float(view.row<BFloat16>(row)[col]) : view.row<float>(row)[col];
}

/// Like `store`, does nothing outside the view.
__device__ inline void store_one(const View& view, int64_t row, int64_t col, float value) {
  if (row >= view.rows || col >= view.cols) return;
  if (view.accumulate) value += load_one(view, row, col);
  if (view.dtype == DType::bf16) {
    view.row<uint16_t>(row)[col] = static_cast<uint16_t>(ptx::pack_bfloat16(value, 0));
  } else {
    view.row<float>(row)[col] = value;
  }
}

}  // namespace weft::detail::cuda
