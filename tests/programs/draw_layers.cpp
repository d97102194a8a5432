// Draws calls of the built-in layers, singly and in the patterns of a transformer, which weft overlaps and fuses.

#include "tests/programs/draw.h"

namespace weft::programs {
namespace {

using In = const Arguments&;

/// Calls one to three layers on x, singly or through `project`.
Values call_projections(Builder& b, Value x, const std::vector<DrawnModule>& layers) {
  Values outputs;
  if (b.random.chance(0.3)) {
    for (const DrawnModule& layer : layers) outputs.push_back(b.call_layer(layer, x));
    return outputs;
  }
  std::vector<std::string> paths;
  for (const DrawnModule& layer : layers) {
    paths.push_back(layer.path);
    outputs.push_back({layer.outputs[0], x.ndim});
  }
  return b.call_many(fmt::format("project($0, {{{}}})", fmt::join(paths, ", ")), {x}, outputs, [paths](In in) {
    const auto layer = [&](size_t index) -> const Linear& { return in.model.at<Linear>(paths[index]); };
    if (paths.size() == 1) return project(in[0], {layer(0)});
    if (paths.size() == 2) return project(in[0], {layer(0), layer(1)});
    return project(in[0], {layer(0), layer(1), layer(2)});
  });
}

/// {norm(x + branch), x + branch}
Values add_and_norm(Builder& b, Value x, Value branch) {
  const DrawnModule norm = b.norm_layer(x.width);
  return b.call_many(norm.path + "($0, $1)", {x, branch}, {x, x}, [norm](In in) {
    const auto [normed, total] = norm.kind == DrawnModule::Kind::rms_norm
                                     ? in.model.at<RmsNorm>(norm.path)(in[0], in[1])
                                     : in.model.at<LayerNorm>(norm.path)(in[0], in[1]);
    return Tensors{normed, total};
  });
}

/// The layer that ends a branch, and most often the residual connection around the branch.
Value project_back(Builder& b, Value hidden, Value residual, int64_t grain) {
  const DrawnModule layer = b.linear_layer(hidden.width, residual.width, RowwiseParallel{.grain = grain});
  if (b.random.chance(0.3)) {
    return b.call(layer.path + "($0, $1)", {hidden, residual}, residual,
                  [path = layer.path](In in) { return in.model.at<Linear>(path)(in[0], in[1]); });
  }
  const Value branch = b.call_layer(layer, hidden);
  switch (b.random.between(0, 4)) {
    case 0: return branch;
    case 1: return add(b, branch, residual);
    case 2: return add(b, residual, branch);
    default: {
      const Values outputs = add_and_norm(b, residual, branch);
      b.scope.pool.push_back(outputs[1]);
      return outputs[0];
    }
  }
}

Value maybe_norm(Builder& b, Value x) { return b.random.chance(0.5) ? b.call_layer(b.norm_layer(x.width), x) : x; }

/// Each token's index in its document, as i32 [samples, seq]. An odd token starts a new document.
Value draw_positions(Builder& b) {
  const int64_t seq = b.program.seq;
  const Value tokens = batch_tokens(b);
  return b.call("the positions in documents of $0", {tokens}, tokens, [=](In in) {
    const DTensor places = arange(in.model.mesh(), seq), is_odd = cast(in[0] / 2, DType::i32) * 2 != in[0];
    const DTensor starts = reshape(is_odd * places, {-1, 1, seq}) * (places <= reshape(places, {seq, 1}));
    return places - max(starts, -1).values;
  });
}

/// A bound on the keys, for each query or for each sample. It may lie outside the sample.
Value draw_key_bound(Builder& b, int shift) {
  const Value tokens = batch_tokens(b);
  const int64_t most = b.program.seq / 2;
  const Value bound = b.call(fmt::format("minimum($0, {}) + {}", most, shift), {tokens}, tokens,
                             [=](In in) { return minimum(in[0], most) + shift; });
  if (b.random.chance(0.3)) return reshape_to(b, bound, {-1});
  if (b.random.chance(0.5)) return bound;
  return b.call("max($0, 1).values", {bound}, {.ndim = 1, .integer = true}, [](In in) { return max(in[0], 1).values; });
}

/// The first `kept` tokens of each sample.
Value shortened(Builder& b, Value x, int64_t kept) {
  const Value stack = reshape_to(b, x, {-1, b.program.seq, x.width});
  const Value cut =
      b.call(fmt::format("slice($0, 1, 0, {})", kept), {stack}, stack, [=](In in) { return slice(in[0], 1, 0, kept); });
  return reshape_to(b, cut, {-1, x.width});
}

/// Attention with a scale, and with any of documents, ranges of keys, and fewer keys than queries.
Value draw_masked_attention(Builder& b, Values inputs, AttentionSettings settings, bool rope) {
  const bool packed = b.random.chance(0.4), has_first = b.random.chance(0.4), has_end = b.random.chance(0.5);
  settings.scale = b.random.one_of({0.0, 0.25});
  if (!packed && !rope && b.random.chance(0.7)) {
    settings.key_seq = b.random.between(1, settings.seq);
    for (const size_t i : {1, 2}) inputs[i] = shortened(b, inputs[i], settings.key_seq);
  }
  std::string text =
      fmt::format("attention($0, $1, $2, head_dim {}, rope {}, causal {}, window {}, scale {}, key_seq {}",
                  settings.head_dim, rope, settings.causal, settings.window, settings.scale, settings.key_seq);
  std::vector<DTensor AttentionSettings::*> fields;
  const auto give = [&](const char* name, DTensor AttentionSettings::* field, Value value) {
    text += fmt::format(", {} ${}", name, inputs.size());
    fields.push_back(field);
    inputs.push_back(value);
  };
  if (packed) give("positions", &AttentionSettings::positions, draw_positions(b));
  if (has_first) give("first_key", &AttentionSettings::first_key, draw_key_bound(b, -1));
  if (has_end) give("end_key", &AttentionSettings::end_key, draw_key_bound(b, b.random.between(0, settings.seq)));
  return b.call(text + ')', inputs, inputs[0], [=](In in) {
    AttentionSettings own = settings;
    if (rope) own.rope = &in.model.rope(own.head_dim);
    for (size_t i = 0; i < fields.size(); ++i) own.*fields[i] = in[3 + i];
    return attention(in[0], in[1], in[2], own);
  });
}

}  // namespace

Value draw_embedding(Builder& b, Value tokens) {
  const int64_t width = b.draw_width();
  const auto look_up = [&](Value ids, int64_t rows) {
    if (b.random.chance(0.7)) {
      ids = b.call("flatten($0)", {ids}, {.ndim = 1, .integer = true}, [](In in) { return flatten(in[0]); });
    }
    const Value found = b.random.chance(0.9)
                            ? b.call_layer(b.embedding_layer(rows, width), ids)
                            : b.call("embedding($0, $1)", {ids, b.parameter({rows, width})}, {width, ids.ndim + 1},
                                     [](In in) { return embedding(in[0], in[1]); });
    return found.ndim == 2 ? found : reshape_to(b, found, {-1, width});
  };
  const Value x = look_up(tokens, b.vocabulary);
  if (!b.random.chance(0.15)) return x;
  const Value places = b.call("positions($0)", {tokens}, tokens, [](In in) { return positions(in[0]); });
  return add(b, x, look_up(places, b.program.seq));
}

Value draw_linear(Builder& b) {
  const Value x = b.pick();
  if (b.random.chance(0.15)) {
    const Value stack = reshape_to(b, x, {-1, b.program.seq, x.width});
    const Value y = b.call_layer(b.linear_layer(x.width, b.draw_width()), stack);
    return reshape_to(b, y, {-1, y.width});
  }
  std::vector<DrawnModule> layers(b.random.one_of({1, 1, 2, 3}));
  for (DrawnModule& layer : layers) layer = b.linear_layer(x.width, b.draw_width(), ColwiseParallel{});
  const Values outputs = call_projections(b, x, layers);
  b.scope.pool.insert(b.scope.pool.end(), outputs.begin(), outputs.end() - 1);
  return outputs.back();
}

Value draw_mlp(Builder& b) {
  const Value residual = b.pick(), x = maybe_norm(b, residual);
  const int64_t width = b.random.one_of({2, 7, 8, 16, 24});
  const DrawnModule gate = b.linear_layer(x.width, width, ColwiseParallel{});
  const DrawnModule up = b.linear_layer(x.width, width, ColwiseParallel{});
  if (b.random.chance(0.4)) {
    const Value hidden = b.call(fmt::format("project_swiglu($0, {}, {})", gate.path, up.path), {x}, {width, x.ndim},
                                [gate = gate.path, up = up.path](In in) {
                                  return project_swiglu(in[0], in.model.at<Linear>(gate), in.model.at<Linear>(up));
                                });
    if (b.random.chance(0.3)) b.scope.pool.push_back(hidden);
    return project_back(b, hidden, residual, 0);
  }
  const Values halves = call_projections(b, x, {gate, up});
  const Value hidden = b.call("swiglu($0, $1)", halves, halves[0], [](In in) { return swiglu(in[0], in[1]); });
  // A fused kernel must still leave these for a later statement that reads them.
  if (b.random.chance(0.3)) b.scope.pool.push_back(b.random.one_of({halves[0], halves[1], hidden}));
  return project_back(b, hidden, residual, 0);
}

Value draw_attention(Builder& b) {
  const Value residual = b.pick(), x = maybe_norm(b, residual);
  const int64_t seq = b.program.seq, head_dim = b.random.one_of({2, 4, 8});
  const int64_t kv_heads = b.random.between(1, 3), heads = kv_heads * b.random.between(1, 2);
  const auto layer = [&](int64_t count) {
    return b.linear_layer(x.width, count * head_dim, ColwiseParallel{.grain = head_dim});
  };
  Values qkv = call_projections(b, x, {layer(heads), layer(kv_heads), layer(kv_heads)});
  if (b.random.chance(0.2)) qkv[0] = b.call_layer(b.norm_layer(head_dim), qkv[0]);
  if (b.random.chance(0.2)) {
    qkv[1] = b.call(fmt::format("rotate($0, rope, {})", seq), {qkv[1]}, qkv[1],
                    [=](In in) { return rotate(in[0], in.model.rope(head_dim), seq); });
  }
  if (b.random.chance(0.15)) qkv[2] = qkv[1];
  if (b.random.chance(0.1)) qkv[1] = qkv[2] = qkv[0];

  const bool rope = b.random.chance(0.5), causal = b.random.chance(0.7);
  const int64_t window = causal && b.random.chance(0.3) ? 2 : 0;
  if (!b.plain && b.random.chance(0.7)) {
    const Value masked = draw_masked_attention(b, qkv, {seq, head_dim, nullptr, causal, window}, rope);
    return project_back(b, masked, residual, head_dim);
  }
  const Value mixed = b.call(
      fmt::format("attention($0, $1, $2, head_dim {}, rope {}, causal {}, window {})", head_dim, rope, causal, window),
      qkv, qkv[0], [=](In in) {
        return attention(in[0], in[1], in[2],
                         {seq, head_dim, rope ? &in.model.rope(head_dim) : nullptr, causal, window});
      });
  return project_back(b, mixed, residual, head_dim);
}

Value draw_norm(Builder& b) {
  const Value x = b.pick();
  if (b.random.chance(0.5)) return b.call_layer(b.norm_layer(x.width), x);
  const Values outputs = b.random.shuffled(add_and_norm(b, x, b.pick(x.width)));
  b.scope.pool.push_back(outputs[0]);
  return outputs[1];
}

}  // namespace weft::programs
