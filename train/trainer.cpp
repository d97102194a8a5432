#include "weft/train/trainer.h"

#include <algorithm>

#include "weft/dtensor/emit.h"
#include "weft/dtensor/relocate.h"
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

namespace weft {

using namespace detail;

namespace {

enum Total { kSum, kCount, kTotals };

Tensor total(const Tensor& totals, Total index) { return totals.slice({index, index + 1}).reshape({}); }

Module& materialized(Module& model, const DeviceMesh& mesh, const UpdateRule& rule, const TrainerOptions& options) {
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
      optimizer_(materialized(model, mesh, rule, options_), rule, options_.optimizer),
      partial_totals_(Tensor::zeros(mesh.device(), {kTotals}, DType::f32)),
      totals_(Tensor::zeros(mesh.device(), {kTotals}, DType::f32)),
      partial_count_(Tensor::zeros(mesh.device(), {}, DType::i32)),
      count_(Tensor::zeros(mesh.device(), {}, DType::i32)) {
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

void Trainer::emit_passes(const Batch& batch, const std::vector<Batch>& inputs, bool training, bool opens_step,
                          bool closes_step) {
  MicroBatchSteps steps{.count = inputs.size(), .training = training};
  steps.forward = [&](size_t index) {
    std::optional<TrainingMode> mode;
    if (training && dropout_) mode.emplace(generator_, sample_numbers(batch, inputs, index));
    Loss loss = loss_(inputs[index]);
    check(loss.sum && loss.count && loss.sum.ndim() == 0 && loss.count.ndim() == 0,
          "Trainer: the loss function must return a sum and a count that are both scalars.");
    if (loss.count.exact_count()) loss.count = DTensor(loss.count.exact_count());
    return loss;
  };
  steps.begin_backward = [&](size_t index) {
    const bool last = closes_step && index + 1 == inputs.size();
    model_.set_gradient_sync(options_.reduce_every_micro_batch || last);
  };
  // Kept partial on every axis, the totals need no communication until the step ends.
  steps.tally = [&](const Loss& loss) {
    if (!training) mesh_.device().recorder().release_drafts();
    const Layout partial{.partial = axes_of(mesh_)};
    const auto add = [&](const DTensor& value, Total index) {
      relocate(mesh_, Move{value.to_local(), {}, value.layout(), partial, add_to(total(partial_totals_, index))});
    };
    add(loss.sum, kSum);
    if (loss.count.dtype() != DType::i32) return add(loss.count, kCount);
    emit_kernel(mesh_, "count", &Kernels::count,
                {.in = loss.count.redistribute(partial).to_local(), .out = add_to(partial_count_)}, {});
  };

  if (opens_step) {
    for (const Tensor& totals : {partial_totals_, partial_count_}) {
      emit_map(mesh_, "zero", formulas::Fill{}, {write_to(totals)});
    }
  }
  if (MicroBatchSchedule* schedule = model_.schedule()) return schedule->emit(steps);
  const Loss loss = steps.forward(0);
  if (training) {
    steps.begin_backward(0);
    loss.sum.backward();
  }
  steps.tally(loss);
}

void Trainer::emit_finish(bool training) {
  const ContextGuard context(mesh_.device().recorder(), "loss");
  const Layout replicated = Layout::replicated(1);
  relocate(mesh_, Move{partial_totals_, {kTotals}, {replicated.dims, axes_of(mesh_)}, replicated, write_to(totals_)});
  relocate(mesh_, Move{partial_count_, {}, {.partial = axes_of(mesh_)}, {}, write_to(count_)});
  if (!training) return;
  const Tensor divisor = Tensor::empty(mesh_.device(), {}, DType::f32);
  emit_map(mesh_, "add", formulas::Add{}, {total(totals_, kCount), count_, write_to(divisor)});
  optimizer_.step(DTensor(divisor, mesh_, {}, {}));
  generator_.advance(optimizer_.gradient_scale());
}

std::vector<Trainer::Segment> Trainer::record(const Batch& batch, bool training) {
  const auto reset_gradients = [&] {
    model_.set_gradient_sync(true);
    if (training) std::ranges::for_each(parameters_, &Parameter::zero_grad, &Named<Parameter>::item);
  };
  reset_gradients();
  const ScopeExit on_failure_too(reset_gradients);

  std::vector<Segment> segments;
  const auto add = [&](std::string name, const std::vector<Batch>& inputs, const std::function<void()>& body) {
    Device& device = mesh_.device();
    const EmitOptions options{options_.async_tp, options_.fuse.value_or(device.kind() == DeviceKind::cuda)};
    segments.push_back(
        {std::move(name), inputs, 1, std::make_unique<Executable>(device, device.recorder().record(body, options))});
  };
  const MicroBatchSchedule* schedule = model_.schedule();
  const std::vector<int64_t> sizes = micro_batches(batch);
  if (schedule) {
    std::vector<Batch> inputs;
    inputs.reserve(sizes.size());
    for (const int64_t size : sizes) inputs.push_back(batch_like(batch, size));
    add("pipeline", inputs, [&] { emit_passes(batch, inputs, training, true, true); });
  }
  // Otherwise the first micro-batch writes the gradients and later ones add to them: at most three programs.
  for (size_t i = 0; !schedule && i < sizes.size(); ++i) {
    const bool last = i + 1 == sizes.size();
    if (i > 1 && sizes[i] == sizes[i - 1] && (!last || options_.reduce_every_micro_batch)) {
      ++segments.back().repeats;
      continue;
    }
    const std::vector inputs{batch_like(batch, sizes[i])};
    add(fmt::format("micro-batch {}", i + 1), inputs, [&] { emit_passes(batch, inputs, training, i == 0, last); });
  }
  add("update", {}, [&] { emit_finish(training); });
  return segments;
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
  std::vector<Segment> segments = record(batch, training);
  CommunicationLog log;
  for (const Segment& segment : segments) log.add(segment.executable->program(), segment.name, segment.repeats);
  check_step_agreement(mesh_, log);
  for (const Segment& segment : segments) arena_bytes_ = std::max(arena_bytes_, segment.executable->arena_bytes());
  if (recordings_.size() == kMostRecordings) recordings_.pop_back();
  recordings_.push_front({placeholders_like(batch, batch.samples()), training, std::move(segments)});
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

  float totals[kTotals];
  mesh_.device().download(totals, totals_.data(), sizeof totals);
  int32_t exact_count = 0;
  mesh_.device().download(&exact_count, count_.data(), sizeof exact_count);
  const double count = exact_count + static_cast<double>(totals[kCount]);
  const Optimizer::Report report = training ? optimizer_.report() : Optimizer::Report{};
  return {.loss = count > 0 ? totals[kSum] / count : 0,
          .count = std::llround(count),
          .grad_norm = report.grad_norm,
          .updated = report.updated};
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
