#pragma once

// Run-time choice of instructions. Kernels are plain loops, compiled once for each instruction set by being inlined
// into a function that has it. Nothing else is built for the wider sets, so the linker can't pick a wrong copy.

namespace weft::detail::cpu {

enum class Isa { baseline, avx512, avx512_bf16 };

/// The best that this CPU has, or less if the environment's WEFT_MAX_ISA is "avx2", "avx_vnni" or "avx512". The
/// baseline is x86-64-v3 or NEON; a CPU without it is an Error.
Isa isa();

/// Whether it multiplies bytes at the width of those vectors, with AVX-512 VNNI or AVX-VNNI.
bool has_vnni();

#ifdef __x86_64__

#define WEFT_AVX512 gnu::target("avx512f,avx512bw,avx512dq,avx512vl")
#define WEFT_AVX512_BF16 gnu::target("avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")
#define WEFT_AVX512_VNNI gnu::target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
#define WEFT_AVX_VNNI gnu::target("avxvnni")

template <class Body>
[[WEFT_AVX512, gnu::flatten]] void on_avx512(const Body& body) {
  body();
}

template <class Body>
[[WEFT_AVX512_BF16, gnu::flatten]] void on_avx512_bf16(const Body& body) {
  body();
}

template <class Body>
[[WEFT_AVX512_VNNI, gnu::flatten]] void on_avx512_vnni(const Body& body) {
  body();
}

template <class Body>
[[WEFT_AVX_VNNI, gnu::flatten]] void on_avx_vnni(const Body& body) {
  body();
}

#endif

template <class Body>
[[gnu::flatten, gnu::noinline]] void on_baseline(const Body& body) {
  body();
}

/// Calls `body`, with its loops compiled for the widest vectors that the CPU has.
template <class Body>
void vectorized(const Body& body) {
#ifdef __x86_64__
  if (isa() != Isa::baseline) return on_avx512(body);
#endif
  on_baseline(body);
}

}  // namespace weft::detail::cpu
