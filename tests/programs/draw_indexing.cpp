// Draws the elementwise functions, and the ops that compare, choose and follow indices. As in draw_ops.cpp, every
// result is smooth. So an op with a kink is multiplied by what is zero there, and a choice among floats has a clear
// winner.

#include "tests/programs/draw.h"

namespace weft::programs {
namespace {

using In = const Arguments&;

struct Expression {
  const char* text;
  DTensor (*run)(In);
};

DTensor squared(const DTensor& x) { return x * x; }

const std::vector<Expression> kOfOneMatrix{
    {"exp(tanh($0)) - 1", [](In in) { return exp(tanh(in[0])) - 1; }},
    {"log($0 * $0 + 1)", [](In in) { return log(squared(in[0]) + 1); }},
    {"sqrt($0 * $0 + 1) - 1", [](In in) { return sqrt(squared(in[0]) + 1) - 1; }},
    {"$0 * rsqrt($0 * $0 + 1)", [](In in) { return in[0] * rsqrt(squared(in[0]) + 1); }},
    {"sigmoid($0)", [](In in) { return sigmoid(in[0]); }},
    {"silu($0)", [](In in) { return silu(in[0]); }},
    {"logsigmoid($0)", [](In in) { return logsigmoid(in[0]); }},
    {"abs($0) * tanh($0)", [](In in) { return abs(in[0]) * tanh(in[0]); }},
    {"sign($0) * squared(tanh($0))", [](In in) { return sign(in[0]) * squared(tanh(in[0])); }},
    {"squared(tanh($0 - clamp($0, -0.25, 0.5)))",
     [](In in) { return squared(tanh(in[0] - clamp(in[0], -0.25, 0.5))); }},
    {"log_softmax($0) / 4", [](In in) { return log_softmax(in[0]) / 4; }},
    {"$0 + full($0.shape(), 0.25) - full_like($0, 0.5)",
     [](In in) { return in[0] + full(in.model.mesh(), in[0].shape(), 0.25, in[0].dtype()) - full_like(in[0], 0.5); }}};

const std::vector<Expression> kOfTwoMatrices{
    {"squared(tanh(maximum($0, $1) - $1))", [](In in) { return squared(tanh(maximum(in[0], in[1]) - in[1])); }},
    {"squared(tanh(minimum($0, $1) - $0))", [](In in) { return squared(tanh(minimum(in[0], in[1]) - in[0])); }},
    {"where($0 < $1, squared(tanh($0 - $1)), 0)",
     [](In in) { return where(in[0] < in[1], squared(tanh(in[0] - in[1])), 0); }},
    {"($0 >= $1) * squared(tanh($0 - $1))", [](In in) { return (in[0] >= in[1]) * squared(tanh(in[0] - in[1])); }}};

/// Of a matrix and the numbers of its rows, all of which meet.
const std::vector<Expression> kAcrossRows{
    {"$0 + log_softmax($0, 0) / 8", [](In in) { return in[0] + log_softmax(in[0], 0) / 8; }},
    {"gather($0, 0, max($1) - $1)", [](In in) { return gather(in[0], 0, max(in[1]) - in[1]); }},
    {"scatter_add($0, 0, abs($1 - 1) * ($1 > 0), $0) / 2",
     [](In in) { return scatter_add(in[0], 0, abs(in[1] - 1) * (in[1] > 0), in[0]) / 2; }},
    {"$0 - max(tanh($0) - 3 * $1, 0).values", [](In in) { return in[0] - max(tanh(in[0]) - 3 * in[1], 0).values; }},
    {"$0 - max(mean(tanh($0) - 3 * $1, {1}))", [](In in) { return in[0] - max(mean(tanh(in[0]) - 3 * in[1], {1})); }}};

Value call_one_of(Builder& b, const std::vector<Expression>& expressions, const Values& inputs) {
  const Expression expression = b.random.one_of(expressions);
  return b.call(expression.text, inputs, inputs[0], expression.run);
}

/// An i32 [tokens, width] that is 0 in a column that the row's token chooses, and has no other value twice in a row.
Value draw_distances(Builder& b, int64_t width) {
  const Value column = reshape_to(b, batch_tokens(b), {-1, 1});
  const Value offsets =
      b.call(fmt::format("arange({}) - clamp($0, {{}}, {})", width, width - 1), {column}, {width, 2, true},
             [=](In in) { return arange(in.model.mesh(), width) - clamp(in[0], {}, width - 1); });
  return b.call("where($0 < 0, -2 * $0 - 1, 2 * $0)", {offsets}, offsets,
                [](In in) { return where(in[0] < 0, -2 * in[0] - 1, 2 * in[0]); });
}

}  // namespace

Value draw_function(Builder& b) {
  const Value x = b.pick();
  return b.random.chance(0.7) ? call_one_of(b, kOfOneMatrix, {x})
                              : call_one_of(b, kOfTwoMatrices, {x, b.pick(x.width)});
}

Value draw_indexing(Builder& b) {
  const Value x = b.pick(), distances = draw_distances(b, x.width);
  const int64_t k = b.random.between(1, std::min<int64_t>(x.width, 3));
  const Value picked{k}, picks{k, 2, true};
  const auto draw_index = [&] {
    const auto nearest = [=](In in) { return topk(in[0], k, -1, false).indices; };
    const auto halved = [=](In in) { return cast(topk(in[0], k).indices / 2, DType::i32); };
    return b.random.chance(0.5)
               ? b.call(fmt::format("topk($0, {}, -1, false).indices", k), {distances}, picks, nearest)
               : b.call(fmt::format("cast(topk($0, {}).indices / 2, i32)", k), {distances}, picks, halved);
  };
  const auto draw_scores = [&] {
    return b.call("tanh($0) - 3 * $1", {x, distances}, x, [](In in) { return tanh(in[0]) - 3 * in[1]; });
  };
  switch (b.random.between(0, 6)) {
    case 0:
      return b.call("gather($0, 1, $1)", {x, draw_index()}, picked, [](In in) { return gather(in[0], 1, in[1]); });
    case 1:
      return b.call("scatter_add($0, -1, $1, $2)", {x, draw_index(), b.pick(x.width)}, x,
                    [](In in) { return scatter_add(in[0], -1, in[1], in[2]); });
    case 2: {
      const Values best = b.call_many(fmt::format("topk($0, {})", k), {draw_scores()}, {picked, picks}, [=](In in) {
        const auto [values, indices] = topk(in[0], k);
        return Tensors{values, indices};
      });
      return b.call("scatter_add($0, 1, $2, sigmoid($1))", {x, best[0], best[1]}, x,
                    [](In in) { return scatter_add(in[0], 1, in[2], sigmoid(in[1])); });
    }
    case 3:
      return b.call("$0 + max($1, 1, true).values", {x, draw_scores()}, x,
                    [](In in) { return in[0] + max(in[1], 1, true).values; });
    case 4:
      return b.call("$0 * (arange(width) != argmax($1, 1, true))", {x, draw_scores()}, x,
                    [=](In in) { return in[0] * (arange(in.model.mesh(), x.width) != argmax(in[1], 1, true)); });
    case 5:
      return b.call("where(($2 > 1) & ~($2 == 4) | ($2 <= 0), $0, $1)", {x, b.pick(x.width), distances}, x,
                    [](In in) { return where(((in[2] > 1) & ~(in[2] == 4)) | (in[2] <= 0), in[0], in[1]); });
    default: {
      const Value counts =
          b.call("sum($0 < 3, {1}, true)", {distances}, {1, 2, true}, [](In in) { return sum(in[0] < 3, {1}, true); });
      return b.call("$0 / cast($1, dtype)", {x, counts}, x, [](In in) { return in[0] / cast(in[1], in[0].dtype()); });
    }
  }
}

Value draw_experts(Builder& b) {
  const Value x = b.pick();
  const int64_t experts = b.random.one_of({1, 2, 3, 7}), k = b.random.between(1, std::min<int64_t>(experts, 3));
  const Value logits = b.call_layer(b.linear_layer(x.width, experts), x), distances = draw_distances(b, experts);
  const std::string path = b.experts_layer(experts, x.width).path;
  const bool balances = b.random.chance(0.4);
  return b.call(fmt::format("{}($0, the top {} of softmax(tanh($1) - 3 * $2)), balanced {}", path, k, balances),
                {x, logits, distances}, x, [=](In in) {
                  const DTensor probabilities = softmax(cast(tanh(in[1]) - 3 * in[2], DType::f32));
                  const auto [weights, choices] = topk(probabilities, k);
                  if (balances) {
                    add_loss("balance",
                             measure_balance(probabilities, choices, {.targets = in.model.batch.targets}).loss, 0.3F);
                  }
                  return in.model.at<Experts>(path)(in[0], choices, weights);
                });
}

Value draw_indexing_across_samples(Builder& b) {
  const Value x = b.pick();
  const Value rows = b.call("the row numbers of $0", {x}, {x.width, 2, true}, [](In in) {
    return broadcast_to(reshape(arange(in.model.mesh(), in[0].shape()[0]), {-1, 1}), in[0].shape());
  });
  return call_one_of(b, kAcrossRows, {x, rows});
}

}  // namespace weft::programs
