#include "weft/train/step_recorder.h"

#include <algorithm>
#include <map>

#include "weft/dtensor/emit.h"
#include "weft/nn/parameter_state.h"
#include "weft/runtime/error.h"
#include "weft/runtime/passes.h"
#include "weft/runtime/scope_exit.h"
#include "weft/train/micro_batches.h"

namespace weft::detail {
namespace {

std::vector<const Allocation*> gradient_memory(const Module& model) {
  std::vector<const Allocation*> slabs;
  for (const auto& [name, parameter] : model.named_parameters()) {
    if (parameter.frozen()) continue;
    const Allocation* slab = parameter.state().slabs->grad.buffer()->allocation.get();
    if (std::ranges::find(slabs, slab) == slabs.end()) slabs.push_back(slab);
  }
  return slabs;
}

}  // namespace

Loss call_loss(const LossFunction& loss, const Batch& batch,
               const std::function<void(const Parameter&, const DTensor&)>& assign) {
  Recorder& recorder = batch.mesh().device().recorder();
  const ScopeExit leave([&] { recorder.assignment_sink() = nullptr; });
  recorder.assignment_sink() = [&](const Parameter& parameter, const DTensor& value) {
    if (assign) assign(parameter, value);
  };
  // Dropout's masks follow from the scope, so it must be the same with a pipeline as without.
  const ContextGuard context(recorder, "", {});
  Loss result;
  try {
    result = loss(batch);
  } catch (const Error&) {
    rethrow_at(recorder.context());
  }
  check_ratio(result, "the loss function's result");
  return result;
}

StepRecorder::Segments StepRecorder::record() const {
  Recorder& recorder = batch.mesh().device().recorder();
  Segments segments = record_passes(Purpose::step).value_or(Segments{});
  const auto finish = [&] {
    const ContextGuard context(recorder, "loss");
    tally.emit_reduce();
    if (!optimizer) return;
    optimizer->step(tally.emit_count());
    assignments.emit_apply(optimizer->gradient_scale());
    generator.advance(optimizer->gradient_scale());
  };
  segments.push_back(segment("update", record_program(finish)));
  if (!tally.needs_scales()) return segments;

  const ScopeExit resume([&, observer = recorder.op_observer()] { recorder.set_op_observer(observer); });
  recorder.set_op_observer(nullptr);
  std::optional<Segments> counting = record_passes(Purpose::counts_from_batch);
  Segments all = (counting ? std::move(counting) : record_passes(Purpose::counts)).value_or(Segments{});
  const auto find_scales = [&] {
    const ContextGuard context(recorder, "loss");
    tally.emit_reduce();
    tally.emit_scales();
  };
  all.push_back(segment("scales", record_program(find_scales)));
  std::ranges::move(segments, std::back_inserter(all));
  return all;
}

std::optional<StepRecorder::Segments> StepRecorder::record_passes(Purpose purpose) const {
  Recorder& recorder = batch.mesh().device().recorder();
  const ScopeExit leave([&] { recorder.set_weightless(false); });
  recorder.set_weightless(purpose == Purpose::counts_from_batch);

  Segments segments;
  const auto add = [&](const std::string& name, const std::vector<Batch>& inputs, bool opens_step, bool closes_step) {
    Program program = record_program([&] { emit_passes(purpose, inputs, opens_step, closes_step); });
    if (purpose != Purpose::step && !keep_only_counts(program)) return false;
    segments.push_back(segment(purpose == Purpose::step ? name : "counts of " + name, std::move(program), inputs));
    return true;
  };
  if (model.schedule() && purpose != Purpose::counts_from_batch) {
    std::vector<Batch> inputs(sizes.size());
    std::ranges::transform(sizes, inputs.begin(), [&](int64_t size) { return batch_like(batch, size); });
    add("pipeline", inputs, true, true);
    return segments;
  }
  // Otherwise the first micro-batch writes the gradients and later ones add to them: at most three programs.
  for (size_t i = 0; i < sizes.size(); ++i) {
    const bool last = i + 1 == sizes.size();
    if (i > 1 && sizes[i] == sizes[i - 1] && (!last || options.reduce_every_micro_batch)) {
      ++segments.back().repeats;
    } else if (!add(fmt::format("micro-batch {}", i + 1), {batch_like(batch, sizes[i])}, i == 0, last)) {
      return std::nullopt;
    }
  }
  return segments;
}

void StepRecorder::emit_passes(Purpose purpose, const std::vector<Batch>& inputs, bool opens_step,
                               bool closes_step) const {
  MicroBatchSteps steps{.count = inputs.size(), .with_backward = optimizer != nullptr && purpose == Purpose::step};
  steps.forward = [&](size_t index) { return forward(purpose, inputs, index); };
  steps.backward = [&](size_t index, const Objective& objective, std::vector<BackwardRoot> roots) {
    model.set_gradient_sync(options.reduce_every_micro_batch || (closes_step && index + 1 == inputs.size()));
    backward(objective, std::move(roots));
  };
  steps.tally = [&](const Loss& value) {
    if (!steps.with_backward) batch.mesh().device().recorder().release_drafts();
    tally.emit_add(0, {purpose == Purpose::step ? value.sum : DTensor{}, value.count},
                   purpose == Purpose::counts_from_batch);
  };

  if (opens_step) tally.emit_zero();
  if (model.schedule() && purpose != Purpose::counts_from_batch) return model.schedule()->emit(steps);
  const Objective objective = steps.forward(0);
  if (steps.with_backward) steps.backward(0, objective, {});
  steps.tally(objective.loss);
}

Objective StepRecorder::forward(Purpose purpose, const std::vector<Batch>& inputs, size_t index) const {
  const DeviceMesh& mesh = batch.mesh();
  std::optional<TrainingMode> mode;
  if (optimizer && dropout) mode.emplace(generator, sample_numbers(batch, inputs, index));
  Objective objective;
  std::map<std::string, size_t> calls;
  // A term is added to the totals at once: in its own stage, and before recompute lets go of it.
  const LossTerms terms(mesh, inputs[index].samples(), [&](const LossTerm& term) {
    const size_t slot = tally.slot_of(term, calls[term.name]++);
    const auto& [sum, count] = term.value;
    if (purpose == Purpose::step) {
      tally.emit_add(slot, term.value);
    } else if (term.weight) {
      tally.emit_add(slot, {{}, count}, purpose == Purpose::counts_from_batch);
    }
    if (!term.weight || !sum.requires_grad()) return;
    objective.terms.push_back({sum.alias(), *term.weight, slot, !mesh.device().recorder().muted()});
  });
  objective.loss = call_loss(loss, inputs[index], [&](const Parameter& parameter, const DTensor& value) {
    if (optimizer && purpose == Purpose::step) assignments.emit_add(parameter, value, inputs[index].samples());
  });
  if (objective.loss.count.exact_count()) objective.loss.count = DTensor(objective.loss.count.exact_count());
  return objective;
}

void StepRecorder::backward(const Objective& objective, std::vector<BackwardRoot> roots) const {
  if (objective.loss.sum && objective.loss.sum.requires_grad()) roots.push_back({objective.loss.sum});
  for (const auto& [sum, weight, slot, here] : objective.terms) {
    const DTensor scale = tally.scale(slot);  // Every stage asks, so that all of them count.
    if (!here) continue;
    const Tensor seed = Tensor::empty(batch.mesh().device(), {}, DType::f32);
    emit_map(batch.mesh(), "seed", formulas::Affine{weight}, {scale.to_local(), write_to(seed)});
    roots.push_back({sum, DTensor(seed, batch.mesh(), {}, {})});
  }
  check(!objective.loss.sum || objective.loss.sum.requires_grad() || !objective.terms.empty(),
        "backward: the loss depends on nothing that needs a gradient.");
  if (!roots.empty()) weft::backward(roots);
}

bool StepRecorder::keep_only_counts(Program& program) const {
  // What the model does besides, such as logging a tensor, must happen only once.
  std::erase_if(program, [&](const Instruction& instruction) {
    const auto lasts = [&](const Use& use) {
      return use.writes() && !use.allocation->in_arena() && !tally.holds(*use.allocation);
    };
    return !instruction.is_point_to_point() &&
           (std::ranges::any_of(instruction.uses, lasts) || std::ranges::none_of(instruction.uses, &Use::writes));
  });
  remove_dead_code(program);
  return std::ranges::none_of(program,
                              [](const Instruction& instruction) { return instruction.action.name == kStandIn; });
}

Program StepRecorder::record_program(const std::function<void()>& body) const {
  Device& device = batch.mesh().device();
  return device.recorder().record(body, {options.async_tp, options.fuse.value_or(device.kind() == DeviceKind::cuda)});
}

Trainer::Segment StepRecorder::segment(std::string name, Program program, std::vector<Batch> inputs) const {
  // Activations wait for the backward pass where the gradients are going to be. A later micro-batch would find
  // gradients there, and need the whole arena anyway.
  std::vector<const Allocation*> lenders;
  if (optimizer && !model.schedule() && sizes.size() == 1 && !inputs.empty()) lenders = gradient_memory(model);
  return {std::move(name), std::move(inputs), 1,
          std::make_unique<Executable>(batch.mesh().device(), std::move(program), lenders)};
}

}  // namespace weft::detail
