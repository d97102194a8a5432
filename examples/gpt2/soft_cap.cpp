#include "soft_cap.h"

#include "changes.h"

namespace gpt2 {
namespace {

using Views = std::span<const weft::View>;

void soft_cap_on_cpu(weft::View x, weft::View grad, weft::View out) {
  for (int64_t row = 0; row < x.rows; ++row) {
    for (int64_t col = 0; col < x.cols; ++col) soft_cap_element(x, grad, out, row, col);
  }
}

}  // namespace

weft::DTensor soft_cap(const weft::DTensor& x) {
  const weft::CustomOp op{
      .name = "soft_cap",
      .signature = {"... -> ..."},  // Any dimension may be split.
      .forward = {[](Views v) { soft_cap_on_cpu(v[0], {}, v[1]); },
                  [](Views v, CUstream_st* stream) { soft_cap_on_cuda(v[0], {}, v[1], stream); }},
      .backward = {[](Views v) { soft_cap_on_cpu(v[0], v[1], v[2]); },
                   [](Views v, CUstream_st* stream) { soft_cap_on_cuda(v[0], v[1], v[2], stream); }}};
  return op({x})[0];
}

}  // namespace gpt2
