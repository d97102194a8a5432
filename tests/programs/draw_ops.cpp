// Draws ops on tensors. Every result is a smooth function of its inputs, with a smooth gradient, so that a rounding
// error can't grow into a disagreement.

#include <cmath>
#include <numeric>

#include "tests/programs/draw.h"

namespace weft::programs {
namespace {

using In = const Arguments&;

Value multiply(Builder& b, Value x, Value y) {
  return b.call("$0 * $1", {x, y}, x.ndim >= y.ndim && x.width >= y.width ? x : y, [](In in) { return in[0] * in[1]; });
}

Value softmax_over(Builder& b, Value x, int dim) {
  return b.call(fmt::format("softmax($0, {})", dim), {x}, x, [=](In in) { return softmax(in[0], dim); });
}

Value mean_over(Builder& b, Value x, int dim) {
  Value result = x;
  if (dim == x.ndim - 1) result.width = 1;
  return b.call(fmt::format("mean($0, {{{}}}, true)", dim), {x}, result,
                [=](In in) { return mean(in[0], {dim}, true); });
}

Value transposed(Builder& b, Value x) {
  return b.call("transpose($0)", {x}, x, [](In in) { return transpose(in[0]); });
}

Value permuted_by(Builder& b, Value x, const std::vector<int>& order) {
  return b.call(fmt::format("permute($0, {})", order), {x}, x, [=](In in) { return permute(in[0], order); });
}

Value matrix_product(Builder& b, Value x, Value y, Value result) {
  return b.call("matmul($0, $1)", {x, y}, result, [](In in) { return matmul(in[0], in[1]); });
}

Value linear_product(Builder& b, Value x, Value weight, int64_t width) {
  return b.call("linear($0, $1)", {x, weight}, {width}, [](In in) { return linear(in[0], in[1]); });
}

Value sliced(Builder& b, Value x, int dim, int64_t begin, int64_t end) {
  return b.call(fmt::format("slice($0, {}, {}, {})", dim, begin, end), {x}, {end - begin, x.ndim},
                [=](In in) { return slice(in[0], dim, begin, end); });
}

Value joined(Builder& b, Value x, Value y, int dim) {
  return b.call(fmt::format("concatenate({{$0, $1}}, {})", dim), {x, y}, {x.width + y.width, x.ndim},
                [=](In in) { return concatenate({in[0], in[1]}, dim); });
}

/// Something that broadcasts to x.
Value draw_operand(Builder& b, Value x) {
  switch (b.random.between(0, 9)) {
    case 0: return b.parameter({x.width});
    case 1: return b.parameter({1, x.width});
    case 2: return b.parameter(b.pipeline_axis.empty() ? Shape{} : Shape{1});
    case 3: return mean_over(b, b.pick(), 1);
    case 4: return b.call("scalar(mesh, 0.7)", {}, {1, 0}, [](In in) { return scalar(in.model.mesh(), 0.7F); });
    default: return b.pick(x.width);
  }
}

/// {tanh(x * gain), x * gain}
CustomOp make_soft_cap() {
  using Views = std::span<const View>;
  const auto forward = [](Views v) {  // x, gain; then the two outputs
    for (int64_t t = 0; t < v[0].rows; ++t) {
      for (int64_t d = 0; d < v[0].cols; ++d) {
        const float scaled = read_element(v[0], t, d) * read_element(v[1], 0, d);
        write_element(v[2], t, d, std::tanh(scaled));
        write_element(v[3], t, d, scaled);
      }
    }
  };
  const auto backward = [](Views v) {  // x, gain; the outputs' gradients; then the gradients of x and gain
    for (int64_t d = 0; d < v[0].cols; ++d) {
      const float gain = read_element(v[1], 0, d);
      float total = 0;
      for (int64_t t = 0; t < v[0].rows; ++t) {
        const float x = read_element(v[0], t, d), capped = std::tanh(x * gain);
        const float gradient = read_element(v[2], t, d) * (1 - capped * capped) + read_element(v[3], t, d);
        write_element(v[4], t, d, gradient * gain);
        total += gradient * x;
      }
      write_element(v[5], 0, d, total);
    }
  };
  return {"soft_cap", {"... d, d -> ... d, ... d"}, {forward}, {backward}};
}

}  // namespace

Value add(Builder& b, Value x, Value y) {
  return b.call("$0 + $1", {x, y}, x.ndim >= y.ndim && x.width >= y.width ? x : y, [](In in) { return in[0] + in[1]; });
}

Value scale(Builder& b, Value x, float factor) {
  return b.call(fmt::format("$0 * {}", factor), {x}, x, [=](In in) { return in[0] * factor; });
}

Value reshape_to(Builder& b, Value x, const Shape& shape) {
  return b.call(fmt::format("reshape($0, {})", shape), {x}, {shape.back(), static_cast<int>(shape.size()), x.integer},
                [=](In in) { return reshape(in[0], shape); });
}

Value draw_arithmetic(Builder& b) {
  const Value x = b.pick(), y = draw_operand(b, x);
  // A matrix that is wider than its operand, or as wide, gives the result its shape on either side.
  const bool swap = b.random.chance(0.3);
  const Value left = swap ? y : x, right = swap ? x : y;
  switch (b.random.between(0, 4)) {
    case 0: return b.call("$0 - $1", {left, right}, x, [](In in) { return in[0] - in[1]; });
    case 1: return multiply(b, left, right);
    case 2: return b.call("$0 / ($1 * $1 + 1)", {left, right}, x, [](In in) { return in[0] / (in[1] * in[1] + 1); });
    default: return add(b, left, right);
  }
}

Value draw_activation(Builder& b) {
  const Value x = b.pick();
  switch (b.random.between(0, 12)) {
    case 0: return b.call("-$0", {x}, x, [](In in) { return -in[0]; });
    case 1: return b.call("affine($0, 0.8, 0.1)", {x}, x, [](In in) { return affine(in[0], 0.8F, 0.1F); });
    case 2: return b.call("1 - 1 / ($0 * $0 + 1)", {x}, x, [](In in) { return 1 - 1 / (in[0] * in[0] + 1); });
    // Alone, relu's gradient jumps at zero, and rounding decides on which side an element falls.
    case 3: return b.call("relu($0) * $0 / 2", {x}, x, [](In in) { return relu(in[0]) * in[0] / 2; });
    case 4: return b.call("gelu($0)", {x}, x, [](In in) { return gelu(in[0]); });
    case 5: return b.call("gelu($0, tanh)", {x}, x, [](In in) { return gelu(in[0], Gelu::tanh); });
    case 6: return b.call("swiglu($0, $1)", {x, b.pick(x.width)}, x, [](In in) { return swiglu(in[0], in[1]); });
    case 7: return softmax_over(b, x, -1);
    case 8: return b.call("dropout($0, 0.25)", {x}, x, [](In in) { return dropout(in[0], 0.25F); });
    case 9: return b.call_layer(b.dropout_layer(), x);
    case 10: {
      const bool leaf = b.random.chance(0.3);
      const Value cut = b.call(fmt::format("$0.detach({})", leaf), {x}, x, [=](In in) { return in[0].detach(leaf); });
      return b.random.chance(0.7) ? add(b, cut, b.pick(x.width)) : cut;
    }
    case 11: {
      // An f32 program has no cast to bf16, whose rounding would turn a last bit into an error in the third digit.
      const DType dtype = b.program.options.dtype;
      const Value wide = b.call("cast($0, f32)", {x}, x, [](In in) { return cast(in[0], DType::f32); });
      return b.call("cast($0, dtype)", {scale(b, wide, 0.9F)}, x, [=](In in) { return cast(in[0], dtype); });
    }
    default: return scale(b, x, 0.7F);
  }
}

Value draw_custom_op(Builder& b) {
  const Value x = b.pick();
  const Values outputs = b.call_many("soft_cap({$0, $1})", {x, b.parameter({x.width})}, {x, x},
                                     [op = make_soft_cap()](In in) { return op(in.tensors); });
  b.scope.pool.push_back(outputs[1]);
  return outputs[0];
}

Value draw_product(Builder& b) {
  const Value x = b.pick();
  const int64_t out = b.draw_width();
  switch (b.random.between(0, 5)) {
    case 0: return matrix_product(b, x, b.parameter({x.width, out}), {out});
    case 1: {
      const Value weight = b.parameter({out, x.width});
      return transposed(b, matrix_product(b, weight, transposed(b, x), {out}));
    }
    case 2: {
      const Value vector = matrix_product(b, x, b.parameter({x.width}), {.ndim = 1});
      return add(b, x, scale(b, reshape_to(b, vector, {-1, 1}), 0.25F));
    }
    case 3: {
      const Value factor = b.parameter({x.width, out});
      return linear_product(b, x, linear_product(b, factor, factor, x.width), x.width);
    }
    case 4:
      return b.call("linear($0, $1, $2)", {x, b.parameter({out, x.width}), b.parameter({out})}, {out},
                    [](In in) { return linear(in[0], in[1], in[2]); });
    default: {
      const Values inputs{x, b.parameter({out, x.width}), b.parameter({out}), b.parameter({out, x.width})};
      const Values outputs = b.call_many("linear($0, {{$1, $2}, {$3}})", inputs, {{out}, {out}}, [](In in) {
        return linear(in[0], std::vector<LinearWeights>{{in[1], in[2]}, {in[3]}});
      });
      b.scope.pool.push_back(outputs[0]);
      return outputs[1];
    }
  }
}

Value draw_columns(Builder& b) {
  const Value x = b.pick();
  if (x.width <= 12 && b.random.chance(0.5)) return joined(b, x, b.pick(), -1);
  const int64_t begin = b.random.between(0, x.width / 2);
  return sliced(b, x, 1, begin, b.random.between(begin + 1, x.width));
}

Value draw_on_four_dimensions(Builder& b) {
  const Value x = b.pick();
  const int64_t heads = std::gcd(x.width, b.random.one_of<int64_t>({2, 3, 4, 6}));
  const Shape shape{-1, b.program.seq, heads, x.width / heads};
  const Value stack = reshape_to(b, x, shape);
  if (b.random.chance(0.2)) {
    const Value total = b.call("sum($0, {2})", {stack}, {shape[3], 3}, [](In in) { return sum(in[0], {2}, false); });
    return reshape_to(b, scale(b, total, 0.5F), {-1, shape[3]});
  }

  const std::vector<int> order = b.random.shuffled<int>({0, 1, 2, 3});
  std::vector<int> inverse(order.size());
  for (int dim = 0; dim < 4; ++dim) inverse[order[dim]] = dim;
  const int chosen = b.random.between(1, 3), dim = inverse[chosen];  // Any but the samples.
  Value y = permuted_by(b, stack, order);
  switch (b.random.between(0, 2)) {
    case 0: y = softmax_over(b, y, dim); break;
    case 1:
      y = b.call("broadcast_to($0, $1.shape()) + $1", {mean_over(b, y, dim), y}, y,
                 [](In in) { return broadcast_to(in[0], in[1].shape()) + in[1]; });
      break;
    default: y = sliced(b, joined(b, y, y, dim), dim, 1, shape[chosen] + 1);
  }
  return reshape_to(b, permuted_by(b, y, inverse), {-1, x.width});
}

Value draw_composed_attention(Builder& b) {
  const Value x = b.pick();
  const Shape shape{-1, b.program.seq, x.width};
  const Value queries = reshape_to(b, x, shape), keys = reshape_to(b, b.pick(x.width), shape);
  const Value scores = matrix_product(b, queries, transposed(b, keys), queries);
  Value weights = softmax_over(b, scale(b, scores, 0.25F), -1);
  if (b.random.chance(0.3)) weights = b.call_layer(b.dropout_layer(), weights);
  return reshape_to(b, matrix_product(b, weights, keys, keys), {-1, x.width});
}

Value draw_across_samples(Builder& b) {
  Value x = b.pick();
  switch (b.random.between(0, 5)) {
    case 0: return add(b, x, mean_over(b, x, 0));
    case 1: return add(b, x, softmax_over(b, x, 0));
    case 2: return b.call("$0 - mean($0)", {x}, x, [](In in) { return in[0] - mean(in[0]); });
    default: {
      // Each token attends to every token of the batch, as in a contrastive loss.
      const std::vector<std::string>& axes = b.program.batch_axes.empty() ? b.axes : b.program.batch_axes;
      if (b.random.chance(0.7)) x = b.redistribute(x, {{b.random.one_of(axes)}}, {Replicate{}});
      const Value scores = linear_product(b, x, x, 0);
      return matrix_product(b, softmax_over(b, scale(b, scores, 0.25F), -1), x, x);
    }
  }
}

}  // namespace weft::programs
