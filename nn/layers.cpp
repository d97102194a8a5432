#include "weft/nn/layers.h"

#include "weft/dtensor/signature.h"
#include "weft/nn/parameter_state.h"
#include "weft/nn/parameter_unit.h"
#include "weft/runtime/error.h"

namespace weft {

Linear::Linear(int64_t in, int64_t out, LinearOptions options)
    : weight({out, in}, {.deviation = options.deviation}), bias(options.bias ? Parameter({out}, {}) : Parameter()) {
  register_parameters({{"weight", weight}, {"bias", bias}});
}

std::vector<DTensor> project(const ModuleInput& x, std::initializer_list<std::reference_wrapper<const Linear>> layers) {
  if (std::ranges::any_of(layers, [](const Linear& layer) { return layer.has_hooks(); })) {
    std::vector<DTensor> outputs;
    for (const Linear& layer : layers) outputs.push_back(layer(x));
    return outputs;
  }
  Recorder& recorder = x.tensor.mesh().device().recorder();
  const ContextGuard context(recorder, recorder.context().scope, x.source);
  std::vector<LinearWeights> projections;
  for (const Linear& layer : layers) projections.push_back({layer.weight.value(), layer.bias.value()});
  return linear(x.tensor, projections);
}

Loss linear_cross_entropy(const ModuleInput& x, const Linear& head, const DTensor& targets) {
  check(!head.bias, "linear_cross_entropy: \"{}\" has a bias, which a fused head doesn't take.", head.path());
  const Module::Outputs loss = head.call(x, [&](const DTensor& input) {
    const auto [sum, count] = linear_cross_entropy(input, head.weight.value(), targets);
    return Module::Outputs{sum, count};
  });
  check(loss.size() == 2, "linear_cross_entropy: a hook of \"{}\" must return the sum and the count.", head.path());
  return {loss[0], loss[1]};
}

Embedding::Embedding(int64_t vocabulary, int64_t width, EmbeddingOptions options)
    : weight({vocabulary, width}, {.deviation = options.deviation}), padding_id_(options.padding_id) {
  register_parameters({{"weight", weight}});
}

DTensor Embedding::forward(const DTensor& ids) const {
  const DTensor table = weight.value();
  const ParameterState& state = weight.state();
  if (state.layout == state.compute_layout || weight.unit()->size() != 1 || !state.used_here) {
    return embedding(ids, table, padding_id_);
  }
  // In bytes for each column: rows out and their gradients back, against the table out and its f32 gradient back.
  int64_t table_rows = table.shape()[0];
  for (const Split& split : table.layout().dims[0]) table_rows /= table.mesh().shape()[split.axis].size;
  const int64_t element = size_of(table.dtype());
  if (2 * product(ids.shape()) * element >= table_rows * (element + size_of(DType::f32))) {
    return embedding(ids, table, padding_id_);
  }

  // Nothing then reads the gathered table, so a recording drops the gather.
  const DTensor rows =
      embedding(ids, DTensor(state.compute, state.mesh, state.shape, state.layout, table.edge()), padding_id_);
  // The result has the layout of an ordinary lookup, which is what the other stages of a pipeline expect.
  const Sharding ordinary =
      propagate("embedding", {.factors = "..., v d -> ... d", .weights = {1}}, std::vector{ids, table});
  return rows.redistribute(ordinary.outputs[0].layout);
}

RmsNorm::RmsNorm(int64_t width, float epsilon) : weight({width}, {.mean = 1}), epsilon_(epsilon) {
  register_parameters({{"weight", weight}});
}

LayerNorm::LayerNorm(int64_t width, LayerNormOptions options)
    : weight({width}, {.mean = 1}),
      bias(options.bias ? Parameter({width}, {}) : Parameter()),
      epsilon_(options.epsilon) {
  register_parameters({{"weight", weight}, {"bias", bias}});
}

}  // namespace weft
