#include "weft/pipeline/crossings.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "weft/runtime/error.h"
#include "weft/runtime/scope_exit.h"

namespace weft::detail {

Objective Crossings::follow(const std::function<Objective()>& forward) {
  Objective objective;
  {
    const ScopeExit leave([&] {
      recorder_.set_use_observer(nullptr);
      recorder_.set_muted(false);
      // The model may keep a handle for its next pass, as it would a mask that it has made once.
      for (const auto& [serial, crossing] : crossings_) crossing.handle.rebind(crossing.by_stage.begin()->second);
    });
    recorder_.begin_forward_pass();  // Each micro-batch gathers its weights and reduces their gradients for itself.
    recorder_.set_use_observer(this);
    enter(0);
    objective = forward();
    for (int stage = 1; stage < stages_.size(); ++stage) {
      check(std::ranges::count(visits_, stage, &Visit::stage) > 0,
            "pipeline: the loss never called the module at which stage {} begins.", stage);
    }
    enter(stages_.size() - 1);
    objective.loss = {objective.loss.sum.alias(), objective.loss.count.alias()};
  }
  // The stages in between pass a tensor on.
  for (auto& [serial, crossing] : crossings_) {
    for (int stage = crossing.by_stage.begin()->first; stage < crossing.by_stage.rbegin()->first; ++stage) {
      if (!crossing.by_stage.contains(stage)) crossing.by_stage[stage] = received_contents(crossing.handle, stage);
    }
  }
  find_gradients(objective);
  return objective;
}

void Crossings::enter(int stage) {
  if (!visits_.empty() && stage == this->stage()) return;
  check(!recorder_.capturing(), "pipeline: stage {} must begin outside recompute.", stage);
  visits_.push_back({recorder_.next_serial(), stage});
  recorder_.set_muted(stage != own_);
}

void Crossings::observe_use(const DTensor& tensor) {
  const uint64_t serial = tensor.serial();
  // What was made before the pass, such as the batch, is on every stage.
  if (serial > visits_.back().first_serial || serial < visits_.front().first_serial) return;
  const int made_in = std::prev(std::ranges::upper_bound(visits_, serial, {}, &Visit::first_serial))->stage;
  if (made_in == stage() && !crossings_.contains(serial)) return;
  if (made_in > stage()) {
    fail(
        "pipeline: stage {} uses a tensor {} that stage {} makes, but tensors only go on to later stages. List the "
        "cuts "
        "as the model runs. If it is called twice, prepare both inputs before the first call.",
        stage(), to_string(tensor.shape()), made_in);
  }

  Crossing& crossing = crossings_.try_emplace(serial, Crossing{tensor, made_in}).first->second;
  if (crossing.bound == stage()) return;
  if (!crossing.by_stage.contains(stage())) crossing.by_stage[stage()] = received_contents(tensor, stage());
  crossing.by_stage[crossing.bound] = tensor.rebind(crossing.by_stage[stage()]);
  crossing.bound = stage();
}

Crossings::Contents Crossings::received_contents(const DTensor& tensor, int stage) const {
  const Shape shape = tensor.layout().local_shape(tensor.mesh(), tensor.shape());
  Tensor local = Tensor::placeholder(stages_.device(), shape, tensor.dtype());
  // Like the receive that will fill it, its memory is no part of a module that is being recomputed.
  if (stage == own_) recorder_.emit_earlier(recorder_.position(), [&] { recorder_.allocate(local.buffer()); });
  return {local, DTensor(local, tensor.mesh(), tensor.shape(), tensor.layout()).detach(tensor.requires_grad()).edge()};
}

void Crossings::find_gradients(const Objective& objective) {
  std::unordered_map<const Node*, const Edge*> before_cut;
  for (const auto& [serial, crossing] : crossings_) {
    for (const auto& [stage, contents] : crossing.by_stage) {
      const auto earlier = crossing.by_stage.find(stage - 1);
      if (earlier != crossing.by_stage.end()) before_cut[contents.second.node.get()] = &earlier->second.second;
    }
  }
  std::vector<const Edge*> pending{&objective.loss.sum.edge()};
  for (const Objective::Term& term : objective.terms) pending.push_back(&term.sum.edge());
  for (std::unordered_set<const Node*> seen; !pending.empty();) {
    const Edge& edge = *pending.back();
    pending.pop_back();
    if (!edge) continue;
    reached_.emplace(edge.node.get(), edge.output);
    if (!seen.insert(edge.node.get()).second) continue;
    for (const Edge& input : edge.node->inputs) pending.push_back(&input);
    if (const auto leaf = before_cut.find(edge.node.get()); leaf != before_cut.end()) pending.push_back(leaf->second);
  }
}

std::vector<DTensor> Crossings::at(int cut, bool differentiated) const {
  std::vector<DTensor> tensors;
  for (const auto& [serial, crossing] : crossings_) {
    const auto& [handle, bound, by_stage] = crossing;
    if (!by_stage.contains(cut - 1) || !by_stage.contains(cut)) continue;
    if (differentiated && !reaches(by_stage.at(cut).second)) continue;
    const auto& [local, edge] = by_stage.at(stages_.rank());
    tensors.emplace_back(local, handle.mesh(), handle.shape(), handle.layout(), edge);
  }
  return tensors;
}

}  // namespace weft::detail
