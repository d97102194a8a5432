#include "weft/rpc/remote_module.h"

#include "weft/dtensor/emit.h"
#include "weft/nn/parameter_unit.h"
#include "weft/rpc/pass.h"

namespace weft::rpc {

using namespace detail;

namespace {

using weft::detail::ParameterState;

/// A copy of a module's trainable weights, which is made again after each change. Tapes hold on to the older ones.
struct WeightsCopy {
  Tensor slab;
  uint64_t writes = 0;
};

/// Gives each use of one parameter a node of its own, so that backward passes share nothing.
class HostedUnit final : public weft::detail::ParameterUnit {
 public:
  HostedUnit(std::string name, std::shared_ptr<WeightsCopy> copy)
      : ParameterUnit(std::move(name)), copy_(std::move(copy)) {}

  DTensor value(const ParameterState& member) override {
    if (member.is_held_quantized()) return attach_parameter(members()[0], member.master);
    if (member.frozen) return attach_parameter(members()[0], member.compute);
    member.slabs->sync(member.mesh);
    const Tensor& weights = member.slabs->compute;
    if (!copy_->slab || copy_->writes != weights.buffer()->writes) {
      copy_->slab = {};  // Unless a tape holds it, its memory is free for the next copy.
      *copy_ = {clone(member.mesh, weights), weights.buffer()->writes};
    }
    return attach_parameter(members()[0], weft::detail::slab_view(copy_->slab, member.span.begin, member.shape));
  }

 private:
  std::shared_ptr<WeightsCopy> copy_;
};

/// Null if no pass reached that worker.
RRef<Pass> part_on(const std::string& owner, const Gradients& gradients) {
  const auto found = std::ranges::find(gradients.parts, owner, &AnyRRef::owner);
  return found == gradients.parts.end() ? RRef<Pass>() : *found;
}

/// Adds a parameter's gradient in the pass to `sum`.
void add_gradient(const Parameter& parameter, const RRef<Pass>& pass, weft::detail::Accumulator& sum) {
  const Tensor gradient = pass ? pass.local_value().gradient_of(parameter) : Tensor();
  if (gradient) emit_copy(parameter.state().mesh, gradient, sum.claim());
}

DTensor serve_forward(const RemoteModule& module, const std::vector<DTensor>& inputs) {
  return module.local_value().forward(inputs);
}

StateDict serve_state_dict(const RemoteModule& module) { return module.local_value().module->state_dict(); }

void serve_load_state_dict(const RemoteModule& module, const StateDict& state) {
  std::map<std::string, Parameter> parameters;
  for (const auto& [name, parameter] : module.local_value().module->named_parameters()) parameters[name] = parameter;
  for (const auto& [name, value] : state) {
    check(parameters.contains(name), "the module has no parameter \"{}\".", name);
    check(value.shape() == parameters[name].shape(), "\"{}\" has the shape {}, but the value {}.", name,
          to_string(parameters[name].shape()), to_string(value.shape()));
  }
  for (const auto& [name, value] : state) parameters[name].assign(value);
}

StateDict serve_get_gradients(const RemoteModule& module, const RRef<Pass>& pass) {
  StateDict gradients;
  for (const auto& [name, parameter] : module.local_value().module->named_parameters()) {
    const ParameterState& state = parameter.state();
    weft::detail::Accumulator sum{state.layout, Tensor::empty(state.mesh.device(), state.shape, DType::f32)};
    add_gradient(parameter, pass, sum);
    if (sum.filled) gradients[name] = DTensor(sum.local, state.mesh, state.shape, state.layout);
  }
  return gradients;
}

void serve_set_learning_rate(const RRef<HostedOptimizer>& part, double lr) {
  part.local_value().optimizer.set_learning_rate(lr);
}

void serve_step(const RRef<HostedOptimizer>& part, const RRef<Pass>& pass) {
  auto& [module, optimizer] = part.local_value();
  bool reached = false;
  for (const auto& [name, parameter] : module->named_parameters()) {
    if (parameter.frozen()) continue;
    add_gradient(parameter, pass, parameter.state().grad);
    reached |= parameter.state().grad.filled;
  }
  if (reached) optimizer.step();
}

struct ModuleFunctions {
  Function<DTensor(RemoteModule, std::vector<DTensor>)> forward{"rpc::forward", serve_forward};
  Function<StateDict(RemoteModule)> state_dict{"rpc::state_dict", serve_state_dict};
  Function<void(RemoteModule, StateDict)> load_state_dict{"rpc::load_state_dict", serve_load_state_dict};
  Function<StateDict(RemoteModule, RRef<Pass>)> get_gradients{"rpc::get_gradients", serve_get_gradients};
  Function<void(RRef<HostedOptimizer>, double)> set_learning_rate{"rpc::set_learning_rate", serve_set_learning_rate};
  Function<void(RRef<HostedOptimizer>, RRef<Pass>)> step{"rpc::step", serve_step};
};

const ModuleFunctions& built_in() {
  static const ModuleFunctions functions;
  return functions;
}

}  // namespace

std::vector<AnyFunction> detail::module_functions() {
  const auto& [forward, state_dict, load_state_dict, get_gradients, set_learning_rate, step] = built_in();
  return {forward,
          state_dict,
          load_state_dict,
          get_gradients,
          set_learning_rate,
          step,
          optimizer_function<AdamW>(),
          optimizer_function<Sgd>()};
}

std::shared_ptr<HostedModule> detail::host(const Worker& worker, HostedModule hosted,
                                           const MaterializeOptions& options) {
  const auto copy = std::make_shared<WeightsCopy>();
  const std::vector<Named<Parameter>> parameters = hosted.module->named_parameters();
  for (const auto& [name, parameter] : parameters) {
    check(!parameter.state().materialized() && !parameter.unit(),
          "rpc::host: \"{}\" has its memory or a parallel plan already; pass a module that is newly constructed.",
          name);
  }
  for (const auto& [name, parameter] : parameters) std::make_shared<HostedUnit>(name, copy)->adopt({parameter});
  materialize(*hosted.module, worker.own_mesh(), options);
  return std::make_shared<HostedModule>(std::move(hosted));
}

std::shared_ptr<HostedOptimizer> detail::make_optimizer(const HostedModule& hosted, const UpdateRule& rule) {
  return std::make_shared<HostedOptimizer>(
      HostedOptimizer{hosted.module, Optimizer(*hosted.module, rule, {.clip = INFINITY})});
}

DTensor RemoteModule::forward(const std::vector<DTensor>& inputs) const {
  return worker().rpc_sync(owner(), built_in().forward, *this, inputs);
}

Future<DTensor> RemoteModule::forward_async(const std::vector<DTensor>& inputs) const {
  return worker().rpc_async(owner(), built_in().forward, *this, inputs);
}

StateDict RemoteModule::state_dict() const { return worker().rpc_sync(owner(), built_in().state_dict, *this); }

void RemoteModule::load_state_dict(const StateDict& state) const {
  worker().rpc_sync(owner(), built_in().load_state_dict, *this, state);
}

StateDict RemoteModule::get_gradients(const Gradients& gradients) const {
  return worker().rpc_sync(owner(), built_in().get_gradients, *this, part_on(owner(), gradients));
}

void DistributedOptimizer::set_learning_rate(double lr) const {
  for (const auto& part : parts_) part.rpc_sync(built_in().set_learning_rate, lr);
}

void DistributedOptimizer::step(const Gradients& gradients) const {
  std::vector<Future<void>> replies;
  replies.reserve(parts_.size());
  for (const auto& part : parts_) replies.push_back(part.rpc_async(built_in().step, part_on(part.owner(), gradients)));
  wait_all(replies);
}

}  // namespace weft::rpc
