#include "weft/train/trainer.h"

#include <algorithm>

#include "weft/mesh/agreement.h"
#include "weft/mesh/step_agreement.h"
#include "weft/nn/materialize.h"
#include "weft/nn/micro_batch_schedule.h"
#include "weft/nn/parameter_state.h"
#include "weft/runtime/error.h"
#include "weft/runtime/scope_exit.h"
#include "weft/train/kernel_choice.h"
#include "weft/train/memory_check.h"
#include "weft/train/micro_batches.h"
#include "weft/train/separable.h"
#include "weft/train/step_recorder.h"

namespace weft {

using namespace detail;

namespace {

/// Finds out which stage of a pipeline first uses each parameter. Until they have memory, stand-ins will do.
void place_parameters(const Module& model, const LossFunction& loss, const Batch& example, DType dtype) {
  const DeviceMesh& mesh = example.mesh();
  for (const auto& [name, parameter] : model.named_parameters()) {
    ParameterState& state = parameter.state();
    if (state.materialized()) continue;
    state.name = name;
    state.mesh = mesh;
    state.master = Tensor::placeholder(mesh.device(), state.master_layout().local_shape(mesh, state.shape), DType::f32);
    state.compute = Tensor::placeholder(mesh.device(), {}, dtype);
  }
  const Batch input = placeholders_like(by_sample(example), example.samples());
  model.schedule()->place_parameters([&] {
    const LossTerms ignored(mesh);
    return Objective{call_loss(loss, input)};
  });
}

Module& materialized(Module& model, const DeviceMesh& mesh, const UpdateRule& rule, const LossFunction& loss,
                     const TrainerOptions& options) {
  if (model.schedule() && options.example) place_parameters(model, loss, *options.example, options.dtype);
  check_state_fits(model, mesh, rule, options.optimizer, options.dtype);
  materialize(model, mesh, {.dtype = options.dtype, .seed = options.seed});
  return model;
}

void check_ranks_agree(const std::vector<Named<Parameter>>& model, const DeviceMesh& mesh, const UpdateRule& rule,
                       const TrainerOptions& options) {
  std::string parameters;
  for (const auto& [name, parameter] : model) {
    parameters += fmt::format("{} {}{}\n", name, to_string(parameter.shape()), parameter.frozen() ? " frozen" : "");
  }
  check_same_on_all_ranks(mesh, "the model", parameters);
  check_same_on_all_ranks(mesh, "the trainer's options",
                          fmt::format("dtype {}\nseed {}\nmicro_batch {}\n{}", name_of(options.dtype), options.seed,
                                      options.micro_batch, to_string(rule, options.optimizer)));
}

}  // namespace

Trainer::Trainer(Module& model, const DeviceMesh& mesh, const UpdateRule& rule, LossFunction loss,
                 TrainerOptions options)
    : model_(model),
      mesh_(mesh.root()),
      loss_(std::move(loss)),
      options_(std::move(options)),
      optimizer_(materialized(model, mesh, rule, loss_, options_), rule, options_.optimizer) {
  set_micro_batch(options_.micro_batch);
  check_ranks_agree(parameters_, mesh_, rule, options_);
}

void Trainer::set_micro_batch(int64_t samples) {
  check(samples >= 0, "Trainer: micro_batch can't be negative, but is {}.", samples);
  options_.micro_batch = samples;
  forget_programs();
}

void Trainer::set_dropout(bool enabled) {
  dropout_ = enabled;
  forget_programs();
}

void Trainer::forget_programs() {
  recordings_.clear();
  arena_bytes_ = 0;
}

std::vector<int64_t> Trainer::micro_batches(const Batch& batch) const {
  const MicroBatchSchedule* schedule = model_.schedule();
  std::vector<int64_t> sizes =
      micro_batch_sizes(batch, options_.micro_batch, schedule ? schedule->preferred_count() : 1);
  // Micro-batches that the user didn't ask for must not change the loss.
  if (options_.micro_batch == 0 && sizes.size() > 1 && !is_sum_over_samples(loss_, by_sample(batch), sizes[0])) {
    return {batch.samples()};
  }
  return sizes;
}

Trainer::Recording Trainer::record(const Batch& batch, bool training) {
  const auto reset_gradients = [&] {
    model_.set_gradient_sync(true);
    if (training) std::ranges::for_each(parameters_, &Parameter::zero_grad, &Named<Parameter>::item);
  };
  reset_gradients();
  const ScopeExit on_failure_too(reset_gradients);

  const auto tally = std::make_shared<Tally>(mesh_, model_.schedule() ? model_.schedule()->stage_axes() : 0);
  Assignments assignments;
  const StepRecorder recorder{model_,     loss_,      options_, training ? &optimizer_ : nullptr,
                              generator_, dropout_,   batch,    micro_batches(batch),
                              *tally,     assignments};
  return {placeholders_like(batch, batch.samples()), training, tally, recorder.record()};
}

const Trainer::Recording& Trainer::recording_for(const Batch& batch, bool training) {
  const int64_t frozen = std::ranges::count_if(parameters_, &Parameter::frozen, &Named<Parameter>::item);
  if (std::exchange(frozen_, frozen) != frozen) forget_programs();

  const auto found = std::ranges::find_if(recordings_, [&](const Recording& recording) {
    return recording.training == training && have_same_form(recording.example, batch);
  });
  if (found != recordings_.end()) {
    recordings_.splice(recordings_.begin(), recordings_, found);
    return *found;
  }

  batch.for_each([](std::string_view name, const DTensor& tensor) {
    check(name != "targets" || product(tensor.shape()) <= INT32_MAX,
          "a step takes at most {} targets, but the batch has {}.", INT32_MAX, to_string(tensor.shape()));
  });
  Recording recording = record(batch, training);
  const std::vector<Segment>& segments = recording.segments;
  CommunicationLog log;
  for (const Segment& segment : segments) log.add(segment.executable->program(), segment.name, segment.repeats);
  check_step_agreement(mesh_, log);
  for (const Segment& segment : segments) arena_bytes_ = std::max(arena_bytes_, segment.executable->arena_bytes());
  if (recordings_.size() == kMostRecordings) recordings_.pop_back();
  recordings_.push_front(std::move(recording));
  bound_ = false;
  return recordings_.front();
}

// Ranks' arenas grow at different times, but they must capture their graphs together, so all rebind everything.
void Trainer::bind_arena() {
  const auto bind_all = [&](const std::shared_ptr<std::byte>& arena) {
    for (const Recording& recording : recordings_) {
      for (const Segment& segment : recording.segments) segment.executable->bind(arena, options_.poison_memory);
    }
  };
  // The old arena goes first, so that the two never add up.
  bind_all(nullptr);
  // After the first step, the libraries' memory is already missing from what is free.
  check_arena_fits(mesh_, arena_bytes_,
                   ever_bound_ ? Allowances{} : guess_allowances(mesh_, recordings_.front().segments));
  // The self-check of the kernels borrows the memory that the arena is about to take.
  std::vector<const Program*> programs;
  for (const Recording& recording : recordings_) {
    for (const Segment& segment : recording.segments) programs.push_back(&segment.executable->program());
  }
  choose_kernels(mesh_, programs);
  bind_all(mesh_.device().allocate(arena_bytes_));
  bound_ = ever_bound_ = true;
}

StepResult Trainer::run(const Batch& batch, bool training) {
  if (batch.samples() == 0) return {};
  if (!is_by_sample(batch)) return run(by_sample(batch), training);
  const Recording& recording = recording_for(batch, training);
  if (!bound_) bind_arena();

  int64_t next_sample = 0;
  for (const Segment& segment : recording.segments) {
    if (segment.inputs.empty()) next_sample = 0;  // It ends a run through the batch.
    for (int64_t i = 0; i < segment.repeats; ++i) {
      if (!segment.inputs.empty()) generator_.skip_samples(next_sample);
      for (const Batch& input : segment.inputs) next_sample = copy_samples(batch, next_sample, input);
      segment.executable->run();
    }
  }

  // The programs have updated the weights and used up the gradients, which the host's side has yet to learn.
  for (const auto& [name, parameter] : parameters_) {
    if (!training || parameter.frozen()) continue;
    ++parameter.state().version;
    parameter.zero_grad();
    parameter.state().slabs->mark_updated();
  }

  StepResult result = recording.tally->read();
  const Optimizer::Report report = training ? optimizer_.report() : Optimizer::Report{};
  result.grad_norm = report.grad_norm;
  result.updated = report.updated;
  return result;
}

const std::vector<Trainer::Segment>& Trainer::segments(const Batch& batch) {
  return recording_for(by_sample(batch), true).segments;
}

StateDict Trainer::state_dict() const {
  StateDict state = model_.state_dict();
  state.merge(optimizer_.state_dict());
  state["dropout_counter"] = generator_.counter();
  return state;
}

StepResult Trainer::step(const Batch& batch) try {
  ++steps_taken_;
  return run(batch, true);
} catch (const Error& error) {
  fail("step {}: {}", steps_taken_, error.what());
}

StepResult Trainer::evaluate(const Batch& batch) { return run(batch, false); }

}  // namespace weft
