#include "weft/mesh/sum.h"

#include <algorithm>
#include <type_traits>

// The loader picks a clone before ThreadSanitizer is ready for instrumented code.
#if defined(__x86_64__) && !defined(WEFT_SANITIZE_THREAD)
#define WEFT_WIDEST_VECTORS __attribute__((target_clones("default", "avx2")))
#else
#define WEFT_WIDEST_VECTORS
#endif

namespace weft::detail {
namespace {

inline float widened(float value) { return value; }
inline float widened(BFloat16 value) { return to_float(value); }

template <class Element>
[[gnu::always_inline]] inline void sum_elements(std::span<const void* const> inputs, Element* output, int64_t count) {
  constexpr int64_t kBlock = 512;
  float sums[kBlock];
  for (int64_t first = 0; first < count; first += kBlock) {
    const int64_t length = std::min(kBlock, count - first);
    const Element* a = static_cast<const Element*>(inputs[0]) + first;
    const Element* b = static_cast<const Element*>(inputs[1]) + first;
    for (int64_t i = 0; i < length; ++i) sums[i] = widened(a[i]) + widened(b[i]);
    // Not a range: without optimisation, Clang 19 leaves out the iterator's functions if only clones call them.
    for (size_t input = 2; input < inputs.size(); ++input) {
      const Element* next = static_cast<const Element*>(inputs[input]) + first;
      for (int64_t i = 0; i < length; ++i) sums[i] += widened(next[i]);
    }
    for (int64_t i = 0; i < length; ++i) {
      if constexpr (std::is_same_v<Element, float>) {
        output[first + i] = sums[i];
      } else {
        output[first + i].bits = to_bfloat16(sums[i]).bits;
      }
    }
  }
}

WEFT_WIDEST_VECTORS void sum_any(std::span<const void* const> inputs, void* output, int64_t count, DType dtype) {
  if (dtype == DType::f32) return sum_elements(inputs, static_cast<float*>(output), count);
  sum_elements(inputs, static_cast<BFloat16*>(output), count);
}

}  // namespace

void sum_in_order(std::span<const void* const> inputs, void* output, int64_t count, DType dtype) {
  sum_any(inputs, output, count, dtype);
}

}  // namespace weft::detail
