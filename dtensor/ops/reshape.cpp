#include "weft/dtensor/ops/reshape.h"

#include <algorithm>
#include <numeric>

#include "weft/dtensor/op.h"
#include "weft/runtime/error.h"

namespace weft {
namespace {

/// Two dimensions share a factor when the same number of elements lies outside each: they then begin at the same
/// level of nesting, and can be cut wherever both have a boundary.
Signature reshape_signature(const Shape& from, const Shape& to) {
  std::string from_letters(from.size(), '_'), to_letters(to.size(), '_');
  Signature signature{.linear = true, .output_shapes = {to}};
  char letter = 'a';
  for (size_t i = 0; i < from.size() && product(from) > 0; ++i) {
    for (size_t j = 0; j < to.size() && letter <= 'z'; ++j) {
      const int64_t blocks = std::gcd(from[i], to[j]);
      if (blocks == 1 || product(std::span(from).first(i)) != product(std::span(to).first(j))) continue;
      if (from[i] != to[j]) signature.blocks[letter] = blocks;
      from_letters[i] = to_letters[j] = letter++;
    }
  }
  signature.factors = from_letters + " -> " + to_letters;
  return signature;
}

}  // namespace

DTensor reshape(const OpArgument& x, Shape shape) {
  const std::string asked = to_string(shape);
  if (const auto unknown = std::ranges::find(shape, -1); unknown != shape.end() && product(shape) != 0) {
    *unknown = product(x.shape()) / -product(shape);
  }
  check(product(shape) == product(x.shape()) && std::ranges::all_of(shape, [](int64_t n) { return n >= 0; }),
        "reshape: {} can't become {}.", detail::describe_shape(x), asked);
  if (shape == x.shape()) return x;

  OpCall op("reshape", reshape_signature(x.shape(), shape), {x});
  op.set_output(0, contiguous(op.mesh(), op.input(0)).reshape(op.output_shape(0)));
  return op.finish([local_shape = op.input(0).shape()](OpBackward& back) {
    back.pass(0, contiguous(back.mesh(), back.grad()).reshape(local_shape));
  })[0];
}

}  // namespace weft
