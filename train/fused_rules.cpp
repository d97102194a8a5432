#include "weft/train/fused_rules.h"

#include "weft/dtensor/emit.h"
#include "weft/runtime/error.h"

namespace weft {

using namespace detail;

std::vector<std::string> AdamW::state_names() const {
  check_setting("beta1", beta1, 1);
  check_setting("beta2", beta2, 1);
  check(static_cast<float>(epsilon) > 0, "Optimizer: epsilon must be positive, but is {}.", epsilon);
  return {"exp_avg", "exp_avg_sq"};
}

std::string AdamW::settings() const { return fmt::format("betas {} {}\nepsilon {}", beta1, beta2, epsilon); }

void AdamW::update(GroupUpdate& group) const {
  const RuleState& state = group.state();
  const auto rate1 = static_cast<float>(1 - beta1), rate2 = static_cast<float>(1 - beta2);
  const Tensor correction1 = state.counter.slice({0, 1}), correction2 = state.counter.slice({1, 2});
  emit_map(group.mesh(), "adamw.corrections", formulas::AdamWCorrections{rate1, rate2},
           {correction1, correction2, group.grad_scale(), write_to(correction1), write_to(correction2)});
  for (const SlabRun& run : group.runs()) {
    const Tensor mean = run.part_of(state.slabs[0].item), variance = run.part_of(state.slabs[1].item);
    const formulas::AdamWUpdate formula{rate1, rate2, static_cast<float>(epsilon), run.first->weight_decay,
                                        run.first->lr_scale};
    emit_map(group.mesh(), "adamw", formula,
             {run.weight(), run.grad(), mean, variance, group.lr(), group.grad_scale(), correction1, correction2,
              write_to(run.weight()), write_to(mean), write_to(variance), write_to(run.copy())});
  }
}

std::vector<std::string> Sgd::state_names() const {
  check_setting("momentum", momentum, 1);
  return momentum > 0 ? std::vector<std::string>{"momentum"} : std::vector<std::string>{};
}

std::string Sgd::settings() const { return fmt::format("momentum {}", momentum); }

void Sgd::update(GroupUpdate& group) const {
  const RuleState& state = group.state();
  const Tensor zero = state.counter.slice({0, 1});
  for (const SlabRun& run : group.runs()) {
    const Tensor velocity = state.slabs.empty() ? Tensor{} : run.part_of(state.slabs[0].item);
    const formulas::SgdUpdate formula{static_cast<float>(momentum), run.first->weight_decay, run.first->lr_scale};
    emit_map(group.mesh(), "sgd", formula,
             {run.weight(), run.grad(), velocity ? velocity : zero, group.lr(), group.grad_scale(),
              write_to(run.weight()), write_to(velocity), write_to(run.copy())});
  }
}

}  // namespace weft
