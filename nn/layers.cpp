#include "weft/nn/layers.h"

#include <cmath>

#include "weft/nn/parameter_state.h"
#include "weft/runtime/error.h"

namespace weft {

using namespace detail;

Linear::Linear(int64_t in, int64_t out, LinearOptions options)
    : weight({out, in}, {.deviation = options.deviation}), bias(options.bias ? Parameter({out}, {}) : Parameter()) {
  register_parameters({{"weight", weight}, {"bias", bias}, {kLoraA, lora_a}, {kLoraB, lora_b}});
}

void Linear::add_adapter(int64_t rank, float scale) {
  const ParameterState& base = weight.state();
  check(!lora_a, "LoRA: \"{}\" has an adapter already.", path());
  check(rank > 0 && std::isfinite(scale),
        "LoRA: the rank must be positive and the scale finite, but they are {} and {}.", rank, scale);
  check(!base.materialized() && !weight.unit() && !base.stage,
        "LoRA: it is too late to give \"{}\" an adapter; add adapters before fully_shard, replicate, split_stages and "
        "materialize.",
        path());
  const int64_t out = base.shape[0], in = base.shape[1];
  // PEFT draws A uniformly from ±1/√in, which has this deviation.
  lora_a = Parameter({rank, in}, {.deviation = 1 / std::sqrt(3 * static_cast<float>(in))});
  lora_b = Parameter({out, rank}, {});
  lora_scale_ = scale;

  // If a style has split the weight already, each matrix is split on the dimension that it shares with the weight.
  for (const size_t dim : {0, 1}) {
    ParameterState& matrix = (dim == 0 ? lora_b : lora_a).state();
    matrix.layout.dims[dim] = base.layout.dims[dim];
    matrix.compute_layout = matrix.layout;
    matrix.is_adapter = true;
  }
}

std::vector<DTensor> Linear::multiply(const DTensor& x, const std::vector<LinearWeights>& projections,
                                      const LinearEpilogue& epilogue) const {
  return product_.run ? product_.run(x, projections, epilogue) : linear(x, projections, epilogue);
}

DTensor Linear::operator()(const OpArgument& x, const DTensor& residual) const {
  check(static_cast<bool>(residual), "\"{}\" was called with a residual that is a null DTensor.", path());
  if (has_hooks()) return residual + (*this)(x);
  return call(x, [&](const DTensor& input) { return multiply(input, {values()}, {.residual = residual}); })[0];
}

namespace {

using Linears = std::initializer_list<std::reference_wrapper<const Linear>>;

bool all_join(Linears layers) {
  return layers.size() > 0 && std::ranges::all_of(layers, [](const Linear& layer) { return layer.joins(); });
}

/// The first layer's way of multiplying serves for them all.
std::vector<DTensor> project_jointly(const OpArgument& x, Linears layers, const LinearEpilogue& epilogue) {
  std::vector<LinearWeights> projections;
  for (const Linear& layer : layers) projections.push_back(layer.values());
  return layers.begin()->get().multiply(x, projections, epilogue);
}

}  // namespace

std::vector<DTensor> project(const OpArgument& x, Linears layers) {
  if (all_join(layers)) return project_jointly(x, layers, {});
  std::vector<DTensor> outputs;
  for (const Linear& layer : layers) outputs.push_back(layer(x));
  return outputs;
}

DTensor project_swiglu(const OpArgument& x, const Linear& gate, const Linear& up) {
  if (all_join({gate, up})) return project_jointly(x, {gate, up}, {.swiglu = true})[0];
  const std::vector<DTensor> gate_up = project(x, {gate, up});
  return swiglu(gate_up[0], gate_up[1]);
}

Loss linear_cross_entropy(const OpArgument& x, const Linear& head, const DTensor& targets) {
  check(!head.bias, "linear_cross_entropy: \"{}\" has a bias, which a fused head doesn't take.", head.path());
  const Module::Outputs loss = head.call(x, [&](const DTensor& input) {
    const auto [sum, count] = head.lora_a ? cross_entropy(head.forward(input), targets)
                                          : linear_cross_entropy(input, head.weight.value(), targets);
    return Module::Outputs{sum, count};
  });
  check(loss.size() == 2, "linear_cross_entropy: a hook of \"{}\" must return the sum and the count.", head.path());
  return {loss[0], loss[1]};
}

DTensor linear_cross_entropy_per_token(const OpArgument& x, const Linear& head, const DTensor& targets) {
  check(!head.bias, "linear_cross_entropy_per_token: \"{}\" has a bias, which a fused head doesn't take.", head.path());
  const Module::Outputs losses = head.call(x, [&](const DTensor& input) {
    return Module::Outputs{head.lora_a ? cross_entropy_per_token(head.forward(input), targets)
                                       : linear_cross_entropy_per_token(input, head.weight.value(), targets)};
  });
  check(losses.size() == 1, "linear_cross_entropy_per_token: a hook of \"{}\" must return the losses.", head.path());
  return losses[0];
}

Embedding::Embedding(int64_t vocabulary, int64_t width, EmbeddingOptions options)
    : weight({vocabulary, width}, {.deviation = options.deviation}), padding_id_(options.padding_id) {
  register_parameters({{"weight", weight}});
}

DTensor Embedding::forward(const DTensor& ids) const {
  return lookup_ ? lookup_(ids, padding_id_) : embedding(ids, weight.value(), padding_id_);
}

RmsNorm::RmsNorm(int64_t width, float epsilon, float offset)
    : weight({width}, {.mean = 1 - offset}), epsilon_(epsilon), offset_(offset) {
  register_parameters({{"weight", weight}});
}

LayerNorm::LayerNorm(int64_t width, LayerNormOptions options)
    : weight({width}, {.mean = 1}),
      bias(options.bias ? Parameter({width}, {}) : Parameter()),
      epsilon_(options.epsilon) {
  register_parameters({{"weight", weight}, {"bias", bias}});
}

}  // namespace weft
