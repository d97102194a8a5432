#pragma once

#include <cuda_runtime.h>

#include <cstdint>

// Every instruction that the kernels reach through inline assembly. All but the last exist from sm_80 on.

namespace weft::detail::cuda::ptx {

/// The block's dynamic shared memory, aligned to 16 bytes.
__device__ inline void* shared_memory() {
  extern __shared__ uint4 memory[];
  return memory;
}

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// Two floats, each rounded to the nearest bf16, in one word.
__device__ inline uint32_t pack_bfloat16(float low, float high) {
  uint32_t word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

/// Starts to fill 16 bytes of shared memory with `bytes` from global memory, then zeros. Both ends are aligned.
__device__ inline void copy_async(void* shared, const void* global, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(__cvta_generic_to_global(global)), "r"(bytes)
               : "memory");
}

/// Closes a group of this thread's copies.
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits for all but the `Pending` latest groups of this thread's copies.
template <int Pending>
__device__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

/// The warp loads four 8x8 matrices of 16-bit elements. Lane l points at row l % 8 of matrix l / 8. It receives
/// elements 2 (l % 4) and the next from row l / 4 of each matrix, or of its transpose.
template <bool Transposed>
__device__ void load_matrices(uint32_t (&words)[4], const void* row) {
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

/// The warp computes c[16, 8] += a[16, 16] b[8, 16]ᵀ from bf16, on the tensor cores. Each operand is a list of 8x8
/// matrices as load_matrices leaves them, column by column; `c` holds two floats where the others hold a word.
__device__ inline void multiply_add(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

/// The same for c[16, 8] += a[16, 32] b[8, 32]ᵀ from E4M3, whose words hold four elements. Hopper multiplies FP8 only
/// in `wgmma`, so this widens it to f16, which is exact. The compiler would do that for an `mma` in FP8 too, but in
/// more registers than we have.
__device__ inline void multiply_add_fp8(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 900
  const auto widen = [](uint32_t codes) {
    uint32_t pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(static_cast<uint16_t>(codes)));
    return pair;
  };
  const auto add_half = [&](uint32_t upper, uint32_t lower, uint32_t b) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(widen(upper)), "r"(widen(lower)), "r"(widen(upper >> 16)), "r"(widen(lower >> 16)), "r"(widen(b)),
          "r"(widen(b >> 16)));
  };
  add_half(a[0], a[1], b0);
  add_half(a[2], a[3], b1);
#else
  __trap();  // Kernels::check_can_quantize has refused such a GPU.
#endif
}

}  // namespace weft::detail::cuda::ptx
