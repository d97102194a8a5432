#pragma once

#include <weft/weft.h>

namespace example {

using weft::DTensor;

/// Lion (Chen et al., 2023) steps by the sign of a blend of the gradient and its running mean.
struct Lion {
  double lr = 1e-4;
  float beta1 = 0.9F, beta2 = 0.99F;
  double weight_decay = 0;

  static std::vector<std::string> state_names() { return {"exp_avg"}; }
  void update(weft::ParameterUpdate& p) const {
    DTensor& mean = p.state("exp_avg");
    p.weight = p.weight - p.lr * (weft::sign(beta1 * mean + (1 - beta1) * p.grad) + p.weight_decay * p.weight);
    mean = beta2 * mean + (1 - beta2) * p.grad;
  }
};

/// For each sample, the log probability of the answer called `name`. The targets of its prompt are ignored.
inline DTensor log_probability(const weft::Llama& model, const weft::Batch& batch, const std::string& name) {
  return -weft::sum(weft::linear_cross_entropy_per_token(model(batch[name]), model.lm_head, batch[name + "_targets"]),
                    {1});
}

/// Direct preference optimization (Rafailov et al., 2023).
inline weft::Loss dpo_loss(const weft::Llama& policy, const weft::Llama& reference, const weft::Batch& batch,
                           float beta) {
  const auto reward = [&](const std::string& name) {
    const DTensor before = log_probability(reference, batch, name);
    return beta * (log_probability(policy, batch, name) - before);
  };
  const DTensor chosen = reward("chosen"), margin = chosen - reward("rejected");
  weft::add_metric("margin", margin);
  weft::add_metric("accuracy", margin > 0);
  return {weft::sum(-weft::logsigmoid(margin)), weft::scalar(batch.mesh(), static_cast<float>(batch.samples()))};
}

}  // namespace example
