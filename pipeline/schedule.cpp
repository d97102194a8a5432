#include "weft/pipeline/schedule.h"

#include <algorithm>
#include <deque>
#include <set>

#include "weft/dtensor/emit.h"
#include "weft/mesh/collectives.h"
#include "weft/nn/parameter_state.h"
#include "weft/nn/parameter_unit.h"
#include "weft/pipeline/crossings.h"
#include "weft/runtime/error.h"
#include "weft/runtime/rematerializer.h"

namespace weft::detail {
namespace {

/// Each stage works out for itself what crosses a cut. Both ends describe it so, and the Trainer compares the two.
std::string describe_contents(const std::vector<DTensor>& tensors) {
  std::string text;
  for (const DTensor& tensor : tensors) {
    text += fmt::format("{}{}{} with {}", text.empty() ? "" : " and ", name_of(tensor.dtype()),
                        to_string(tensor.shape()), to_string(tensor.layout(), tensor.mesh()));
  }
  return text;
}

DTensor as_stored(const Parameter& parameter, const Tensor& local) {
  const ParameterState& state = parameter.state();
  const ParameterPlacement held = state.compute_placement();
  return {local, state.mesh, held.shape, held.layout};
}

/// New memory for the gradient of `value`, which is sharded as that is and never partial.
DTensor empty_gradient(const DTensor& value) {
  const Tensor local = Tensor::empty(value.mesh().device(), value.to_local().shape(), value.dtype());
  return {local, value.mesh(), value.shape(), {value.layout().dims}};
}

}  // namespace

void Stage::place_parameters(const std::function<Objective()>& forward) const {
  std::vector<ParameterUse> uses;
  mesh_.device().recorder().record([&] { uses = find_parameter_uses(mesh_, forward); });
  std::ranges::stable_sort(uses, {}, &ParameterUse::stage);
  std::set<const ParameterState*> placed;
  for (const ParameterUse& use : uses) {
    ParameterState& state = use.parameter.state();
    if (state.materialized()) continue;
    if (placed.insert(&state).second) {
      state.stage = Split{.axis = mesh_.root_axes(0)[0], .owner = use.stage};
      state.used_here = false;
    }
    state.used_here |= use.stage == mesh_.rank();
  }
}

// Between two passes a stage starts one send and then one receive, with nothing in between. Its neighbour does the
// matching pair, so the two never wait for each other, even where a send blocks until it is received.
void Stage::emit(const MicroBatchSteps& steps) {
  const ContextGuard context(mesh_.device().recorder(), fmt::format("stage {}", mesh_.rank()));
  std::vector<ParameterUse> loans = find_parameter_uses(mesh_, [&] { return steps.forward(0); });
  std::erase_if(loans, [](const ParameterUse& use) { return use.stage == use.owner(); });
  lend_weights(loans);

  const size_t lead = lead_of(steps);
  std::deque<InFlight> in_flight;
  for (size_t i = 0; i < steps.count + lead; ++i) {
    if (i < steps.count) in_flight.push_back(forward(steps, i));
    if (i < lead) continue;
    if (steps.with_backward) backward(steps, i - lead, in_flight.front());
    in_flight.pop_front();
  }
  if (steps.with_backward) collect_gradients(loans);
}

size_t Stage::lead_of(const MicroBatchSteps& steps) const {
  const size_t later_stages = mesh_.size() - 1 - mesh_.rank();
  return schedule_ == PipelineSchedule::gpipe ? steps.count : std::min(later_stages, steps.count);
}

Stage::InFlight Stage::forward(const MicroBatchSteps& steps, size_t index) const {
  Recorder& recorder = mesh_.device().recorder();
  const int own = mesh_.rank();
  const size_t start = recorder.position();
  Crossings crossings(mesh_, own);
  Objective objective = crossings.follow([&] { return steps.forward(index); });
  recorder.emit_earlier(start, [&] { receive(crossings.values_at(own), own - 1); });
  send(crossings.values_at(own + 1), own + 1);
  if (!is_last()) objective.loss = {};
  if (is_last() && !steps.with_backward) steps.tally(objective.loss);
  return {std::move(objective), crossings.differentiated_at(own), crossings.differentiated_at(own + 1)};
}

void Stage::backward(const MicroBatchSteps& steps, size_t index, const InFlight& micro_batch) const {
  const auto& [objective, inputs, outputs] = micro_batch;
  std::vector<BackwardRoot> roots;
  std::vector<DTensor> received;
  roots.reserve(outputs.size());
  for (const DTensor& output : outputs) roots.push_back({output, received.emplace_back(empty_gradient(output))});
  // Where the next stage needs our last output before it replies, the two messages can't start together: NCCL may
  // hold a send back until a receive of its group has begun. Deferring the receive finishes the send first.
  receive(received, mesh_.rank() + 1, index == 0 && lead_of(steps) == steps.count ? Overlap::defer : Overlap::none);
  steps.backward(index, objective, std::move(roots));
  if (is_last()) steps.tally(objective.loss);
  std::vector<DTensor> gradients(inputs.size());
  std::ranges::transform(inputs, gradients.begin(), &DTensor::grad);
  send(gradients, mesh_.rank() - 1);
}

void Stage::lend_weights(const std::vector<ParameterUse>& loans) const {
  // If two stages may each lend to the other, a send must finish before the next receive begins.
  const bool all_onward = std::ranges::all_of(loans, [](const ParameterUse& use) { return use.owner() < use.stage; });
  for (const ParameterUse& loan : loans) {
    if (mesh_.rank() == loan.stage) borrow(loan.parameter);
  }
  for (const ParameterUse& loan : loans) {
    const auto weight = [&] { return std::vector{as_stored(loan.parameter, loan.parameter.state().compute)}; };
    if (mesh_.rank() == loan.owner()) send(weight(), loan.stage, all_onward ? Overlap::defer : Overlap::none);
    if (mesh_.rank() == loan.stage) receive(weight(), loan.owner());
  }
}

void Stage::collect_gradients(const std::vector<ParameterUse>& loans) const {
  for (const ParameterUse& loan : loans) {
    if (mesh_.rank() != loan.owner() && mesh_.rank() != loan.stage) continue;
    ParameterState& state = loan.parameter.state();
    if (!loan.has_gradient) {
      check(mesh_.rank() == loan.owner() || !state.grad.filled,
            "pipeline: in stage {}, the loss must depend on \"{}\" in every micro-batch or in none.", loan.stage,
            state.name);
      continue;
    }
    const DTensor gradient = as_stored(loan.parameter, state.grad.local);
    if (mesh_.rank() == loan.owner()) {
      // As in `backward`, a send that the borrower may still need must finish before this receive begins.
      const DTensor received = empty_gradient(gradient);
      receive({received}, loan.stage, Overlap::defer);
      emit_copy(mesh_, received.to_local(), state.grad.claim());
      continue;
    }
    if (!state.grad.filled) emit_map(mesh_, "zero", formulas::Fill{}, {state.grad.claim()});
    send({gradient}, loan.owner(), Overlap::none);
    loan.parameter.zero_grad();
  }
}

void Stage::send(const std::vector<DTensor>& tensors, int stage, Overlap overlap) const {
  std::vector<TensorTransfer> transfers;
  for (const DTensor& tensor : tensors) {
    const Tensor local = contiguous(mesh_, tensor.to_local());
    restore(*local.buffer());  // What refills it must not be deferred with the send.
    transfers.push_back({local, {}, {local.size()}});
  }
  const ContextGuard context(mesh_.device().recorder(), overlap);
  if (!tensors.empty()) emit_collective(mesh_, Collective::Kind::send, transfers, stage, describe_contents(tensors));
}

void Stage::receive(const std::vector<DTensor>& tensors, int stage, Overlap overlap) const {
  std::vector<TensorTransfer> transfers(tensors.size());
  std::ranges::transform(tensors, transfers.begin(), [](const DTensor& tensor) {
    return TensorTransfer{{}, tensor.to_local(), {tensor.to_local().size()}};
  });
  const ContextGuard context(mesh_.device().recorder(), overlap);
  if (!tensors.empty()) emit_collective(mesh_, Collective::Kind::receive, transfers, stage, describe_contents(tensors));
}

}  // namespace weft::detail
