#pragma once

#include <weft/runtime/custom_kernel.h>

#include <cmath>

// The arithmetic of an op of our own, for both back ends: x / (1 + |x| / 4), which stays between -4 and 4.

namespace gpt2 {

/// Fills an element of `out`: with the op's value or, given the gradient of that, with the gradient of x.
WEFT_HOST_DEVICE inline void soft_cap_element(const weft::View& x, const weft::View& grad, const weft::View& out,
                                              int64_t row, int64_t col) {
  const float value = weft::read_element(x, row, col), shrink = 4 / (4 + fabsf(value));
  weft::write_element(out, row, col, (grad ? weft::read_element(grad, row, col) * shrink : value) * shrink);
}

void soft_cap_on_cuda(weft::View x, weft::View grad, weft::View out, CUstream_st* stream);

}  // namespace gpt2
