#pragma once

#include "weft/kernels/cuda/pack.cuh"
#include "weft/kernels/formulas.h"

// What becomes of a product while it is still in registers. An epilogue has:
//   kParts                              how many products of one width lie side by side, and reach it together;
//   read(row, col)                      the loads for one pack, so that many can be under way at once;
//   write(row, col, products, loaded)   the arithmetic and the stores.
// Every pack is whole and aligned. A product is rounded where a separate kernel would have read it from memory, so
// fusing changes no result.

namespace weft::detail::cuda::hopper {

__device__ inline PackBits fetch_bf16(const View& view, int64_t row, int64_t col) {
  return fetch_whole(view.row<BFloat16>(row) + col, DType::bf16);
}

__device__ inline Pack widen(const PackBits& bits) { return decode(bits, DType::bf16); }

__device__ inline Pack rounded(const Pack& pack) { return widen(encode(pack, DType::bf16)); }

__device__ inline void store_bf16(const View& view, int64_t row, int64_t col, const Pack& pack) {
  put_whole(view.row<BFloat16>(row) + col, DType::bf16, encode(pack, DType::bf16));
}

/// Writes or accumulates, in either float type.
struct Store {
  static constexpr int kParts = 1;
  View out;

  __device__ PackBits read(int64_t row, int64_t col) const {
    return out.accumulate ? fetch_whole(address_of(out, row, col), out.dtype) : PackBits{};
  }
  __device__ void write(int64_t row, int64_t col, const Packs<1>& product, const PackBits& old) const {
    put_whole(address_of(out, row, col), out.dtype, encode(product.pack[0] + decode(old, out.dtype), out.dtype));
  }
};

struct AddResidual {
  static constexpr int kParts = 1;
  View residual, out;

  __device__ PackBits read(int64_t row, int64_t col) const { return fetch_bf16(residual, row, col); }
  __device__ void write(int64_t row, int64_t col, const Packs<1>& product, const PackBits& loaded) const {
    store_bf16(out, row, col, rounded(product.pack[0]) + widen(loaded));
  }
};

struct SwiGlu {
  static constexpr int kParts = 2;
  View gate_up, out;

  struct Nothing {};

  __device__ Nothing read(int64_t /*row*/, int64_t /*col*/) const { return {}; }
  __device__ void write(int64_t row, int64_t col, const Packs<2>& products, Nothing /*loaded*/) const {
    const Pack gate = rounded(products.pack[0]), up = rounded(products.pack[1]);
    store_bf16(gate_up, row, col, products.pack[0]);
    store_bf16(gate_up, row, out.cols + col, products.pack[1]);
    store_bf16(out, row, col,
               make_pack([&](int i) { return formulas::SwiGlu{}(gate.value[i], up.value[i]).value[0]; }));
  }
};

struct SwiGluBackward {
  static constexpr int kParts = 1;
  View gate, up, grad_gate, grad_up;

  struct Saved {
    PackBits gate, up;
  };

  __device__ Saved read(int64_t row, int64_t col) const {
    return {fetch_bf16(gate, row, col), fetch_bf16(up, row, col)};
  }
  __device__ void write(int64_t row, int64_t col, const Packs<1>& product, const Saved& saved) const {
    const Packs<3> in{{rounded(product.pack[0]), widen(saved.gate), widen(saved.up)}};
    Pack of_gate, of_up;
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const auto grads = formulas::SwiGluBackward{}(in(0, i), in(1, i), in(2, i));
      of_gate.value[i] = grads.value[0];
      of_up.value[i] = grads.value[1];
    }
    store_bf16(grad_gate, row, col, of_gate);
    store_bf16(grad_up, row, col, of_up);
  }
};

}  // namespace weft::detail::cuda::hopper
