#include "weft/models/language_model.h"

#include "weft/runtime/error.h"

namespace weft {

LanguageModel::LanguageModel(const Sizes& sizes, float init_deviation)
    : lm_head(sizes.width, sizes.vocabulary, {.deviation = init_deviation}), query_features_(sizes.query_features) {}

DTensor LanguageModel::forward(const DTensor& tokens, const DTensor& positions, const DTensor& targets) const {
  check(tokens.ndim() == 2, "a language model's tokens must be [batch, seq], not {}.", to_string(tokens.shape()));
  if (positions) {
    check(positions.shape() == tokens.shape() && positions.dtype() == DType::i32,
          "a language model's positions must be i32 {}, like its tokens, not {} {}.", to_string(tokens.shape()),
          name_of(positions.dtype()), to_string(positions.shape()));
  }
  return hidden_states(tokens, {tokens.shape()[1], positions, targets});
}

Loss LanguageModel::loss(const Batch& batch) const {
  const DTensor& targets = batch["targets"];
  return linear_cross_entropy((*this)(batch["tokens"], batch.find("positions"), targets), lm_head, targets);
}

int64_t LanguageModel::parameter_count() const {
  int64_t count = 0;
  for (const auto& [name, parameter] : named_parameters()) count += product(parameter.shape());
  return count;
}

std::vector<WeightUse> LanguageModel::weight_uses() {
  std::vector<WeightUse> uses;
  for (const auto& [name, module] : named_modules()) {
    if (const auto* layer = dynamic_cast<const Linear*>(module)) {
      uses.push_back({layer->weight, product(layer->weight.shape())});
    } else if (const auto* mixture = dynamic_cast<const MixtureOfExperts*>(module)) {
      for (const Parameter& stack : mixture->experts.own_parameters())
        uses.push_back({stack, product(stack.shape()) / mixture->options.experts * mixture->options.top_k});
    }
  }
  return uses;
}

int64_t LanguageModel::active_parameter_count() {
  int64_t count = parameter_count();
  for (const auto& [weight, used] : weight_uses()) count -= product(weight.shape()) - used;
  return count;
}

double LanguageModel::flops_per_token(int64_t seq) {
  double products = static_cast<double>(seq) * static_cast<double>(query_features_);
  for (const WeightUse& use : weight_uses()) products += static_cast<double>(use.used);
  return 6 * products;
}

}  // namespace weft
