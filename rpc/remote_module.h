#pragma once

#include "weft/nn/materialize.h"
#include "weft/rpc/autograd.h"
#include "weft/train/muon.h"
#include "weft/train/optimizer.h"

namespace weft {

/// Lets it be sent in a call.
inline auto fields_of(Muon& rule) {
  auto& [lr, momentum, nesterov, steps, epsilon, weight_decay, scale, joined] = rule;
  return std::tie(lr, momentum, nesterov, steps, epsilon, weight_decay, scale, joined);
}

}  // namespace weft

namespace weft::rpc {

/// A module on the worker that owns it. `host` makes one.
struct HostedModule {
  std::shared_ptr<Module> module;
  std::function<DTensor(const std::vector<DTensor>&)> forward;
};

namespace detail {

std::shared_ptr<HostedModule> host(const Worker& worker, HostedModule hosted, const MaterializeOptions& options);

/// A DistributedOptimizer's part for one module, on that module's owner.
struct HostedOptimizer {
  std::shared_ptr<Module> module;
  Optimizer optimizer;
};
std::shared_ptr<HostedOptimizer> make_optimizer(const HostedModule& hosted, const UpdateRule& rule);

/// The functions that RemoteModule and DistributedOptimizer call.
std::vector<AnyFunction> module_functions();

}  // namespace detail

/// Gives `module` its memory on this worker, so that other workers can train it at the same time. Each forward pass
/// keeps the weights that it has read, so its gradient is right even if they are updated before its backward pass.
/// Return the result from a function, and call that with `remote` to get a RemoteModule.
template <class T>
std::shared_ptr<HostedModule> host(const Worker& worker, std::shared_ptr<T> module,
                                   const MaterializeOptions& options = {}) {
  const auto forward = [&layer = *module](const std::vector<DTensor>& x) -> DTensor {
    if constexpr (requires { DTensor(layer.forward(x[0])); }) {
      if (x.size() == 1) return layer(x[0]);
    }
    if constexpr (requires { DTensor(layer.forward(x[0], x[1])); }) {
      if (x.size() == 2) return layer(x[0], x[1]);
    }
    if constexpr (requires { DTensor(layer.forward(x[0], x[1], x[2])); }) {
      if (x.size() == 3) return layer(x[0], x[1], x[2]);
    }
    fail("the module has no forward that takes {} tensors and returns one; call it in a function of your own.",
         x.size());
  };
  return detail::host(worker, {std::move(module), forward}, options);
}

/// A reference to a module on some worker. Like any RRef, it can be sent to others.
class RemoteModule : public RRef<HostedModule> {
 public:
  RemoteModule() = default;
  RemoteModule(RRef<HostedModule> reference) : RRef(std::move(reference)) {}

  /// Calls the module on one, two or three tensors.
  template <class... Rest>
  DTensor operator()(const DTensor& input, const Rest&... rest) const {
    return forward({input, rest...});
  }
  DTensor forward(const std::vector<DTensor>& inputs) const;
  Future<DTensor> forward_async(const std::vector<DTensor>& inputs) const;

  /// Copies of the master weights, by name.
  StateDict state_dict() const;
  /// Sets the parameters that `state` names. If any name or shape is wrong, it sets none.
  void load_state_dict(const StateDict& state) const;
  /// Copies of the module's gradients in those passes, by name. A parameter that they didn't reach is left out.
  StateDict get_gradients(const Gradients& gradients) const;
};

/// The function that makes a DistributedOptimizer's parts. For any rule but AdamW and Sgd, add it to the list that
/// `launch` takes.
template <class Rule>
const Function<std::shared_ptr<detail::HostedOptimizer>(RemoteModule, Rule)>& optimizer_function() {
  static const Function function(
      "rpc::optimizer_function<" + detail::demangle(typeid(Rule).name()) + ">",
      [](const RemoteModule& module, const Rule& rule) { return detail::make_optimizer(module.local_value(), rule); });
  return function;
}

/// Updates each module where it lives, and keeps the rule's state there. Each module's update is one call, so updates
/// from several workers never overlap. It can be sent in a call, for workers that are to share the state.
class DistributedOptimizer {
 public:
  DistributedOptimizer() = default;
  template <class Rule>
  DistributedOptimizer(const std::vector<RemoteModule>& modules, const Rule& rule) {
    for (auto module = modules.begin(); module != modules.end(); ++module) {
      if (std::find(modules.begin(), module, *module) != module) continue;  // Listed twice, it is still updated once.
      parts_.push_back(module->worker().remote(module->owner(), optimizer_function<Rule>(), *module, rule));
    }
    for (const AnyRRef& part : parts_) part.wait();
  }

  void set_learning_rate(double lr) const;
  /// Applies the `gradients` as they are, with no clipping. A module whose gradient is not finite stays unchanged.
  void step(const Gradients& gradients) const;

  auto fields() { return std::tie(parts_); }

 private:
  std::vector<RRef<detail::HostedOptimizer>> parts_;
};

}  // namespace weft::rpc
