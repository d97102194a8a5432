#include "weft/pipeline/stage.h"

#include <algorithm>

#include "weft/dtensor/emit.h"
#include "weft/mesh/collectives.h"
#include "weft/nn/parameter_state.h"
#include "weft/runtime/error.h"
#include "weft/runtime/scope_exit.h"

namespace weft {

// Between two passes a stage starts one send and then one receive, with nothing in between. Its neighbour does the
// matching pair, so the two never wait for each other, even where a send blocks until it is received.
void Stage::emit(const Passes& passes) {
  const ScopeExit forget([this] { in_flight_.clear(); });
  const ContextGuard context(mesh_.device().recorder(), fmt::format("stage {}", mesh_.rank()));
  lend_weights();

  const size_t lead = lead_of(passes);
  for (size_t i = 0; i < passes.count + lead; ++i) {
    if (i < passes.count) forward(passes, i);
    if (i >= lead && passes.training) backward(passes, i - lead);
  }
  if (passes.training) collect_gradients();
}

size_t Stage::lead_of(const Passes& passes) const {
  const size_t later_stages = mesh_.size() - 1 - mesh_.rank();
  return schedule_ == PipelineSchedule::gpipe ? passes.count : std::min(later_stages, passes.count);
}

void Stage::forward(const Passes& passes, size_t index) {
  Recorder& recorder = mesh_.device().recorder();
  recorder.next_epoch();  // Each micro-batch gathers its weights and reduces their gradients for itself.
  InFlight& micro_batch = in_flight_.emplace_back();
  {
    const ScopeExit leave([&] {
      recorder.set_muted(false);
      reached_ = -1;
    });
    reached_ = 0;
    recorder.set_muted(mesh_.rank() != 0);
    micro_batch.loss = passes.forward(index);
    check(reached_ + 1 == mesh_.size(), "pipeline: the loss never called the module at which stage {} begins.",
          reached_ + 1);
  }
  if (!passes.training) tally(passes, micro_batch.loss);
}

DTensor Stage::cross_into(int next, const DTensor& x) {
  Recorder& recorder = mesh_.device().recorder();
  check(reached_ >= 0, "pipeline: a model that is split into stages runs only in a Trainer's step or evaluate.");
  check(next == ++reached_ && !recorder.noting(),
        "pipeline: \"{}\" begins stage {}, so it must be called once, after the earlier cuts, and outside recompute.",
        recorder.context().scope, next);
  InFlight& micro_batch = in_flight_.back();
  if (next == mesh_.rank() + 1) {
    micro_batch.output = x;
    send(contiguous(mesh_, x.to_local()), next);
  }
  recorder.set_muted(next != mesh_.rank());
  if (next != mesh_.rank()) return x.detach();
  const DTensor received(receive_like(x.to_local(), next - 1), mesh_, x.shape(), x.layout());
  return micro_batch.input = received.detach(true);
}

void Stage::backward(const Passes& passes, size_t index) {
  const InFlight micro_batch = std::move(in_flight_.front());
  in_flight_.pop_front();
  passes.begin_backward(index);
  const auto& [input, output, loss] = micro_batch;
  if (is_last()) {
    loss.sum.backward();
    tally(passes, loss);
  } else {
    // Where the next stage needs our last output before it replies, the two messages can't start together: NCCL may
    // hold a send back until a receive of its group has begun. Deferring the receive finishes the send first.
    const Overlap overlap = index == 0 && lead_of(passes) == passes.count ? Overlap::defer : Overlap::none;
    const DTensor gradient(receive_like(output.to_local(), mesh_.rank() + 1, overlap), mesh_, output.shape(),
                           {output.layout().dims});
    if (output.requires_grad()) output.backward(gradient);
  }
  if (input) send(contiguous(mesh_, input.grad().to_local()), mesh_.rank() - 1);
}

void Stage::tally(const Passes& passes, const Loss& loss) const {
  if (!is_last()) return;
  // The other stages add nothing, so over the pipeline this stage's loss is a partial sum.
  const auto partial = [&](const DTensor& value) {
    return DTensor(value.to_local(), mesh_, value.shape(), value.layout().with(mesh_, {Partial{}}));
  };
  passes.tally({partial(loss.sum), partial(loss.count)});
}

void Stage::lend_weights() const {
  for (const auto& [parameter, owner, borrower] : loans_) {
    if (mesh_.rank() == owner) send(parameter.state().compute, borrower);
    if (mesh_.rank() == borrower) receive(parameter.state().compute, owner);
  }
}

void Stage::collect_gradients() const {
  for (const auto& [parameter, owner, borrower] : loans_) {
    if (parameter.frozen()) continue;
    Accumulator& grad = parameter.state().grad;
    if (mesh_.rank() == owner) emit_copy(mesh_, receive_like(grad.local, borrower), grad.claim());
    if (mesh_.rank() != borrower) continue;
    if (!grad.filled) emit_map(mesh_, "zero", formulas::Fill{}, {grad.claim()});
    send(grad.local, owner, Overlap::none);
    parameter.zero_grad();
  }
}

void Stage::send(const Tensor& tensor, int stage, Overlap overlap) const {
  const ContextGuard context(mesh_.device().recorder(), overlap);
  emit_collective(mesh_, Collective::Kind::send, {{{tensor, {}, {tensor.size()}}}}, stage);
}

void Stage::receive(const Tensor& tensor, int stage) const {
  emit_collective(mesh_, Collective::Kind::receive, {{{{}, tensor, {tensor.size()}}}}, stage);
}

Tensor Stage::receive_like(const Tensor& example, int stage, Overlap overlap) const {
  const ContextGuard context(mesh_.device().recorder(), overlap);
  Tensor tensor = Tensor::empty(mesh_.device(), example.shape(), example.dtype());
  receive(tensor, stage);
  return tensor;
}

}  // namespace weft
