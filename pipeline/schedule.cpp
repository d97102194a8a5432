#include "weft/pipeline/schedule.h"

#include <algorithm>

#include "weft/dtensor/emit.h"
#include "weft/mesh/collectives.h"
#include "weft/nn/parameter_state.h"
#include "weft/runtime/error.h"
#include "weft/runtime/scope_exit.h"

namespace weft::detail {
namespace {

/// Each stage works out for itself what crosses a cut. Both ends describe it so, and the Trainer compares the two.
std::string describe_contents(const DTensor& tensor) {
  return fmt::format("{}{} with {}", name_of(tensor.dtype()), to_string(tensor.shape()),
                     to_string(tensor.layout(), tensor.mesh()));
}

DTensor as_stored(const Parameter& parameter, const Tensor& local) {
  const ParameterState& state = parameter.state();
  return {local, state.mesh, state.shape, state.layout};
}

/// Whether a backward pass from `root` would come to the parameter.
bool depends_on(const Edge& root, const ParameterState& parameter) {
  std::set<const Node*> seen;
  for (std::vector<const Edge*> pending{&root}; !pending.empty();) {
    const Edge& edge = *pending.back();
    pending.pop_back();
    if (!edge) continue;
    if (parameter.edges.contains({edge.node->serial, edge.output})) return true;
    if (!seen.insert(edge.node.get()).second) continue;
    for (const Edge& input : edge.node->inputs) pending.push_back(&input);
  }
  return false;
}

}  // namespace

// Between two passes a stage starts one send and then one receive, with nothing in between. Its neighbour does the
// matching pair, so the two never wait for each other, even where a send blocks until it is received.
void Stage::emit(const MicroBatchSteps& steps) {
  const ScopeExit forget([this] {
    in_flight_.clear();
    with_gradient_.clear();
    for (const SharedWeight& shared : shared_weights_) shared.parameter.state().edges.clear();
  });
  const ContextGuard context(mesh_.device().recorder(), fmt::format("stage {}", mesh_.rank()));
  lend_weights();

  const size_t lead = lead_of(steps);
  for (size_t i = 0; i < steps.count + lead; ++i) {
    if (i < steps.count) forward(steps, i);
    if (i >= lead && steps.training) backward(steps, i - lead);
  }
  if (steps.training) collect_gradients();
}

size_t Stage::lead_of(const MicroBatchSteps& steps) const {
  const size_t later_stages = mesh_.size() - 1 - mesh_.rank();
  return schedule_ == PipelineSchedule::gpipe ? steps.count : std::min(later_stages, steps.count);
}

void Stage::forward(const MicroBatchSteps& steps, size_t index) {
  Recorder& recorder = mesh_.device().recorder();
  recorder.begin_forward_pass();  // Each micro-batch gathers its weights and reduces their gradients for itself.
  InFlight& micro_batch = in_flight_.emplace_back();
  {
    const ScopeExit leave([&] {
      recorder.set_muted(false);
      reached_ = -1;
    });
    // Dropout's masks follow from the scope, so the loss function must see the same one as without a pipeline.
    const ContextGuard context(recorder, "");
    reached_ = 0;
    recorder.set_muted(mesh_.rank() != 0);
    micro_batch.loss = steps.forward(index);
    check(reached_ + 1 == mesh_.size(), "pipeline: the loss never called the module at which stage {} begins.",
          reached_ + 1);
    leave_stage(micro_batch.loss.sum);
  }
  for (const size_t i : micro_batch.borrowed) {
    if (shared_weights_[i].borrower >= micro_batch.first_stage_reached) with_gradient_.insert(i);
  }
  if (!steps.training) tally(steps, micro_batch.loss);
}

void Stage::leave_stage(const DTensor& result) {
  InFlight& micro_batch = in_flight_.back();
  if (!reaches(result.edge(), std::exchange(stage_input_, {}))) micro_batch.first_stage_reached = reached_;
  for (size_t i = 0; i < shared_weights_.size(); ++i) {
    const SharedWeight& shared = shared_weights_[i];
    if (shared.borrower == reached_ && depends_on(result.edge(), shared.parameter.state()))
      micro_batch.borrowed.push_back(i);
  }
}

DTensor Stage::cross_into(int next, const DTensor& x) {
  Recorder& recorder = mesh_.device().recorder();
  if (reached_ < 0 && recorder.muted()) return x;  // The caller is only working out shapes.
  check(reached_ >= 0, "pipeline: a model that is split into stages runs only in a Trainer's step or evaluate.");
  check(next == reached_ + 1 && !recorder.capturing(),
        "pipeline: \"{}\" begins stage {}, so it must be called once, after the earlier cuts, and outside recompute.",
        recorder.context().scope, next);
  leave_stage(x);
  reached_ = next;
  InFlight& micro_batch = in_flight_.back();
  if (next == mesh_.rank() + 1) {
    micro_batch.output = x;
    send(x, next);
  }
  recorder.set_muted(next != mesh_.rank());
  DTensor input = (next == mesh_.rank() ? receive_like(x, x.layout(), next - 1) : x).detach(x.dtype() != DType::i32);
  if (next == mesh_.rank()) micro_batch.input = input;
  stage_input_ = input.edge();
  return input;
}

void Stage::backward(const MicroBatchSteps& steps, size_t index) {
  const InFlight micro_batch = std::move(in_flight_.front());
  in_flight_.pop_front();
  steps.begin_backward(index);
  const auto& [input, output, loss, first_stage_reached, borrowed] = micro_batch;
  if (is_last()) {
    if (loss.sum.requires_grad()) loss.sum.backward();
    tally(steps, loss);
  } else if (mesh_.rank() >= first_stage_reached) {
    // Where the next stage needs our last output before it replies, the two messages can't start together: NCCL may
    // hold a send back until a receive of its group has begun. Deferring the receive finishes the send first.
    const Overlap overlap = index == 0 && lead_of(steps) == steps.count ? Overlap::defer : Overlap::none;
    const DTensor gradient = receive_like(output, {output.layout().dims}, mesh_.rank() + 1, overlap);
    if (output.requires_grad()) output.backward(gradient);
  }
  if (mesh_.rank() > first_stage_reached) send(input.grad(), mesh_.rank() - 1);
}

void Stage::tally(const MicroBatchSteps& steps, const Loss& loss) const {
  if (!is_last()) return;
  // The other stages add nothing, so over the pipeline this stage's loss is a partial sum.
  const auto partial = [&](const DTensor& value) {
    return DTensor(value.to_local(), mesh_, value.shape(), value.layout().with(mesh_, {Partial{}}));
  };
  steps.tally({partial(loss.sum), partial(loss.count)});
}

void Stage::lend_weights() const {
  for (const auto& [parameter, owner, borrower] : shared_weights_) {
    if (mesh_.rank() == owner) send(as_stored(parameter, parameter.state().compute), borrower);
    if (mesh_.rank() == borrower) receive(as_stored(parameter, parameter.state().compute), owner);
  }
}

void Stage::collect_gradients() const {
  for (const size_t index : with_gradient_) {
    const auto& [parameter, owner, borrower] = shared_weights_[index];
    if (mesh_.rank() != owner && mesh_.rank() != borrower) continue;
    Accumulator& grad = parameter.state().grad;
    const DTensor gradient = as_stored(parameter, grad.local);
    if (mesh_.rank() == owner) {
      // As in `backward`, a send that the borrower may still need must finish before this receive begins.
      emit_copy(mesh_, receive_like(gradient, gradient.layout(), borrower, Overlap::defer).to_local(), grad.claim());
      continue;
    }
    if (!grad.filled) emit_map(mesh_, "zero", formulas::Fill{}, {grad.claim()});
    send(gradient, owner, Overlap::none);
    parameter.zero_grad();
  }
}

void Stage::send(const DTensor& tensor, int stage, Overlap overlap) const {
  const Tensor local = contiguous(mesh_, tensor.to_local());
  const ContextGuard context(mesh_.device().recorder(), overlap);
  emit_collective(mesh_, Collective::Kind::send, {{{local, {}, {local.size()}}}}, stage, describe_contents(tensor));
}

void Stage::receive(const DTensor& tensor, int stage) const {
  const Tensor& local = tensor.to_local();
  emit_collective(mesh_, Collective::Kind::receive, {{{{}, local, {local.size()}}}}, stage, describe_contents(tensor));
}

DTensor Stage::receive_like(const DTensor& example, const Layout& layout, int stage, Overlap overlap) const {
  const ContextGuard context(mesh_.device().recorder(), overlap);
  DTensor tensor(Tensor::empty(mesh_.device(), example.to_local().shape(), example.dtype()), mesh_, example.shape(),
                 layout);
  receive(tensor, stage);
  return tensor;
}

}  // namespace weft::detail
