// Draws the tree of blocks and the loss.

#include <algorithm>

#include "tests/programs/draw.h"

namespace weft::programs {
namespace {

using In = const Arguments&;

constexpr Value kIds{.ndim = 2, .integer = true};
constexpr Value kScalar{.ndim = 0};
constexpr Value kCount{.ndim = 0, .integer = true};
constexpr int kDeepestBlock = 3;

void draw_statements(Builder& b, int count);

Value batch_targets(Builder& b) {
  return b.call("batch.targets", {}, kIds, [](In in) { return in.model.batch.targets; });
}

/// The newest matrix, and now and then others, which may be the block's inputs or the same one again.
Values draw_outputs(Builder& b) {
  Values outputs(b.random.one_of({0, 0, 0, 1, 1, 2}));
  for (Value& output : outputs) output = b.random.one_of(b.scope.pool);
  outputs.push_back(b.scope.pool.back());
  return outputs;
}

DrawnModule draw_block(Builder& b, const std::string& name, const Values& inputs) {
  b.begin_block(name, inputs);
  draw_statements(b, b.random.one_of({0, 1, 1, 1, 2, 2, 2, 3}));
  DrawnModule block = b.end_block(draw_outputs(b));
  for (const Value& input : inputs) block.inputs.push_back(input.width);
  b.modules.push_back(block);
  return block;
}

/// Returns the block's last output, and puts the others in the pool.
Value call_block(Builder& b, const DrawnModule& block, const Values& inputs) {
  Values outputs;
  for (const int64_t width : block.outputs) outputs.push_back({width});
  const std::string text = (block.path.empty() ? "model" : block.path) + (inputs.size() == 1 ? "($0)" : "($0, $1)");
  outputs = b.call_many(text, inputs, outputs, [path = block.path](In in) {
    return in.model.at<Block>(path)(in[0], Tensors(in.tensors.begin() + 1, in.tensors.end()));
  });
  b.scope.pool.insert(b.scope.pool.end(), outputs.begin(), outputs.end() - 1);
  return outputs.back();
}

Value draw_block_call(Builder& b) {
  if (b.scope.depth >= kDeepestBlock) return draw_activation(b);
  Values inputs{b.pick()};
  if (b.random.chance(0.25)) inputs.push_back(b.random.one_of(b.scope.pool));
  return call_block(b, draw_block(b, b.new_name("block"), inputs), inputs);
}

Value draw_second_call(Builder& b) {
  std::vector<DrawnModule> blocks = b.modules;
  std::erase_if(blocks, [&](const DrawnModule& module) {
    return module.kind != DrawnModule::Kind::block || module.begins_section;
  });
  if (blocks.empty()) return draw_block_call(b);
  const DrawnModule block = b.random.one_of(blocks);
  Values inputs;
  for (const int64_t width : block.inputs) inputs.push_back(b.pick(width));
  return call_block(b, block, inputs);
}

/// Adds a module that this statement doesn't call.
Value draw_idle_module(Builder& b) {
  const Value x = b.pick();
  b.random.chance(0.5) ? b.linear_layer(x.width, b.draw_width()) : draw_block(b, b.new_name("block"), {x});
  return x;
}

Value draw_second_embedding(Builder& b) {
  const Value x = draw_embedding(b, batch_tokens(b));
  return add(b, x, b.pick(x.width));
}

Value draw_auxiliary_loss(Builder& b) {
  const Value x = b.pick();
  return b.call("add_loss(\"term\", gelu($0) * $0, 0.3), $0", {x}, x, [](In in) {
    add_loss("term", gelu(in[0]) * in[0], 0.3F);
    return in[0];
  });
}

Value draw_redistribution(Builder& b) { return b.redistribute(b.pick()); }

void draw_statements(Builder& b, int count) {
  using Draw = Value (*)(Builder&);
  const std::pair<Draw, int> weighted[] = {{draw_arithmetic, 5},
                                           {draw_activation, 6},
                                           {draw_custom_op, 1},
                                           {draw_product, 2},
                                           {draw_columns, 1},
                                           {draw_on_four_dimensions, 2},
                                           {draw_composed_attention, 1},
                                           {draw_across_samples, b.couples_samples ? 4 : 0},
                                           {draw_linear, 3},
                                           {draw_mlp, 4},
                                           {draw_attention, b.plain ? 2 : 5},
                                           {draw_norm, 3},
                                           {draw_redistribution, 4},
                                           {draw_block_call, 7},
                                           {draw_second_call, 2},
                                           {draw_idle_module, 1},
                                           {draw_auxiliary_loss, 2},
                                           {draw_second_embedding, 1},
                                           {draw_function, b.plain ? 0 : 7},
                                           {draw_indexing, b.plain ? 0 : 7},
                                           {draw_experts, b.plain ? 0 : 4},
                                           {draw_indexing_across_samples, b.couples_samples && !b.plain ? 6 : 0}};
  std::vector<Draw> draws;
  for (const auto& [draw, weight] : weighted) draws.insert(draws.end(), weight, draw);
  for (int i = 0; i < count; ++i) {
    const Value result = b.random.one_of(draws)(b);
    b.scope.pool.push_back(result);
  }
}

/// A block at which a pipeline stage may begin. Earlier values may stay in use after it.
void draw_section(Builder& b) {
  const Value x = b.scope.pool.back();
  if (b.random.chance(0.3)) b.scope.pool.clear();
  ++b.section;
  const DrawnModule block = draw_block(b, fmt::format("section{}", b.section), {x});
  b.modules.back().begins_section = true;
  const Value result = call_block(b, block, {x});
  b.scope.pool.push_back(result);
  draw_statements(b, b.random.one_of({0, 0, 1}));
}

DrawnModule draw_root(Builder& b) {
  b.begin_block("", {kIds});
  b.scope.pool = {draw_embedding(b, b.scope.pool[0])};
  if (b.pipeline_axis.empty()) {
    draw_statements(b, b.random.between(1, 6));
  } else {
    draw_statements(b, b.random.one_of({0, 0, 1}));
    for (int left = b.stages + b.random.between(-1, 1); left > 0; --left) draw_section(b);
  }
  return b.end_block(draw_outputs(b));
}

/// Keeps a layer's weight from being frozen, so that the loss is sure to need a gradient.
void keep_trainable(Builder& b, const DrawnModule& layer) {
  std::ranges::find(b.parameters, layer.weight, &DrawnParameter::name)->may_freeze = false;
}

/// A sum and a count from the loss of each token: weighted, or through a function of each sample's total, as in DPO.
Values draw_per_token_loss(Builder& b, Value x, const DrawnModule& head, bool fused) {
  const Value targets = batch_targets(b), each{b.program.seq};
  const Value losses =
      fused ? b.call(fmt::format("linear_cross_entropy_per_token($0, {}, $1)", head.path), {x, targets}, each,
                     [path = head.path](In in) {
                       return linear_cross_entropy_per_token(in[0], in.model.at<Linear>(path), in[1]);
                     })
            : b.call("cross_entropy_per_token($0, $1)", {b.call_layer(head, x), targets}, each,
                     [](In in) { return cross_entropy_per_token(in[0], in[1]); });
  const Value total = b.random.chance(0.5) ? b.call("sum($0 * where($1 > 2, 0.5, 1))", {losses, targets}, kScalar,
                                                    [](In in) { return sum(in[0] * where(in[1] > 2, 0.5, 1)); })
                                           : b.call("-sum(logsigmoid(1 - sum($0, {1})))", {losses}, kScalar,
                                                    [](In in) { return -sum(logsigmoid(1 - sum(in[0], {1}))); });
  return {total, b.call("sum($0 >= 0)", {targets}, kCount, [](In in) { return sum(in[0] >= 0); })};
}

/// A sum and a count.
Values draw_head(Builder& b, Value x) {
  const bool has_norm = b.random.chance(0.4), fused = b.random.chance(0.55);
  if (has_norm) {
    const DrawnModule norm = b.norm_layer(x.width);
    keep_trainable(b, norm);
    x = b.call_layer(norm, x);
  }
  const DrawnModule head = b.linear_layer(x.width, b.vocabulary, ColwiseParallel{}, /*bias=*/!fused);
  if (!has_norm) keep_trainable(b, head);

  const auto call_loss = [&](const std::string& text, const Values& inputs, const std::function<Loss(In)>& run) {
    return b.call_many(text, inputs, {kScalar, kCount}, [run](In in) {
      const Loss loss = run(in);
      return Tensors{loss.sum, loss.count};
    });
  };
  if (!b.plain && b.random.chance(0.4)) return draw_per_token_loss(b, x, head, fused);
  if (fused) {
    return call_loss(
        fmt::format("linear_cross_entropy($0, {}, $1)", head.path), {x, batch_targets(b)},
        [path = head.path](In in) { return linear_cross_entropy(in[0], in.model.at<Linear>(path), in[1]); });
  }
  const Value logits = b.call_layer(head, x);
  if (b.random.chance(0.8)) {
    return call_loss("cross_entropy($0, $1)", {logits, batch_targets(b)},
                     [](In in) { return cross_entropy(in[0], in[1]); });
  }
  const Value target = b.call_layer(b.embedding_layer(b.vocabulary, b.vocabulary), batch_tokens(b));
  return call_loss("mse_loss($0, $1)", {logits, reshape_to(b, target, {-1, b.vocabulary})},
                   [](In in) { return mse_loss(in[0], in[1]); });
}

/// Unless samples are coupled, every term is a sum over them, so micro-batches add up to the whole.
Values draw_loss(Builder& b) {
  Values loss = draw_head(b, b.scope.pool.back());
  if (b.random.chance(0.2)) {
    const Values second = draw_head(b, b.random.one_of(b.scope.pool));
    loss[0] = add(b, loss[0], second[0]);
    if (b.random.chance(0.5)) loss[1] = add(b, loss[1], second[1]);
  }
  if (b.random.chance(0.2)) loss[0] = scale(b, loss[0], 0.5F);
  // Auxiliary terms also give a gradient to what nothing else has used.
  for (const Value& x : Values(b.scope.pool)) {
    if (!b.random.chance(0.3)) continue;
    const Value squares = b.call("sum($0 * $0)", {x}, kScalar, [](In in) { return sum(in[0] * in[0]); });
    loss[0] = add(b, loss[0], scale(b, squares, 0.02F));
  }
  if (b.couples_samples && b.random.chance(0.3)) {
    // Here backward needs the value of the loss, and not only its gradient.
    loss[0] =
        b.call("$0 * $0 / $1 * 0.1", loss, kScalar, [](In in) { return Loss{in[0] * in[0], in[1]}.mean() * 0.1F; });
  }
  return loss;
}

}  // namespace

Value batch_tokens(Builder& b) {
  return b.call("batch.tokens", {}, kIds, [](In in) { return in.model.batch.tokens; });
}

void draw_model(Builder& b) {
  b.scope.function.name = "loss";
  const DrawnModule root = draw_root(b);
  const Value result = call_block(b, root, {batch_tokens(b)});
  b.scope.pool.push_back(result);
  if (b.random.chance(0.2)) draw_statements(b, 1);
  if (b.couples_samples && b.random.chance(0.6)) b.scope.pool.push_back(draw_across_samples(b));
  b.program.loss = b.end_function(draw_loss(b));
}

}  // namespace weft::programs
