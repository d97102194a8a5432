#include "weft/nn/experts.h"

#include <cmath>

#include "weft/dtensor/op.h"
#include "weft/nn/loss_terms.h"
#include "weft/runtime/error.h"

namespace weft {

using namespace detail;

namespace {

ExpertOptions checked(const ExpertOptions& options) {
  check(1 <= options.top_k && options.top_k <= options.experts,
        "MixtureOfExperts: top_k must be from 1 to the number of experts, but it is {} of {}.", options.top_k,
        options.experts);
  check(std::isfinite(options.balance_weight) && options.balance_weight >= 0 && options.layers >= 1,
        "MixtureOfExperts: balance_weight must be 0 or more and layers 1 or more, but they are {} and {}.",
        options.balance_weight, options.layers);
  return options;
}

}  // namespace

Experts::Experts(int64_t experts, int64_t features, int64_t width, float deviation)
    : gate_proj({experts, width, features}, {.deviation = deviation}),
      up_proj({experts, width, features}, {.deviation = deviation}),
      down_proj({experts, features, width}, {.deviation = deviation}) {
  register_parameters({{"gate_proj", gate_proj}, {"up_proj", up_proj}, {"down_proj", down_proj}});
}

MixtureOfExperts::MixtureOfExperts(int64_t features, int64_t width, const ExpertOptions& options)
    : options(checked(options)),
      gate(features, options.experts, {.deviation = options.deviation}),
      experts(options.experts, features, width, options.deviation) {
  register_modules({{"gate", gate}, {"experts", experts}});
}

DTensor MixtureOfExperts::forward(const DTensor& x, const TokenRows& rows) const {
  check(x.ndim() > 0, "MixtureOfExperts: its input needs a dimension of features, but is a scalar.");
  const DTensor tokens = reshape(x, {product(std::span(x.shape()).first(x.ndim() - 1)), x.shape().back()});
  const DTensor probabilities = softmax(cast(gate(tokens), DType::f32));
  auto [chosen, choices] = topk(probabilities, options.top_k);
  if (rows.targets) {
    const auto [loss, imbalance, is_padding] =
        measure_balance(options.balance_weight > 0 ? probabilities : probabilities.detach(), choices, rows);
    add_loss(kBalance, {loss.sum, loss.count * options.layers}, options.balance_weight);
    add_metric(kImbalance, imbalance);
    if (options.skip_padding) choices = where(is_padding, -1, choices);
  }
  const DTensor weights = options.normalize ? chosen / sum(chosen, {1}, /*keep_dims=*/true) : chosen;
  return reshape(experts(tokens, choices, weights), x.shape());
}

std::vector<Experts*> experts_in(Module& module) {
  std::vector<Experts*> found;
  for (const auto& [name, child] : module.named_modules()) {
    if (auto* experts = dynamic_cast<Experts*>(child)) found.push_back(experts);
  }
  return found;
}

}  // namespace weft
