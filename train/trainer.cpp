#include "weft/train/trainer.h"

#include <algorithm>

#include "weft/dtensor/emit.h"
#include "weft/dtensor/relocate.h"
#include "weft/mesh/agreement.h"
#include "weft/nn/materialize.h"
#include "weft/nn/parameter_state.h"
#include "weft/runtime/error.h"
#include "weft/runtime/scope_exit.h"

namespace weft {
namespace {

enum Total { kSum, kCount, kTotals };

Tensor total(const Tensor& totals, Total index) { return totals.slice({index, index + 1}).reshape({}); }

const Module& materialized(const Module& model, const DeviceMesh& mesh, const TrainerOptions& options) {
  materialize(model, mesh, {.dtype = options.dtype, .seed = options.seed});
  return model;
}

bool alike(const DTensor& a, const DTensor& b) {
  return a.shape() == b.shape() && a.dtype() == b.dtype() && a.layout() == b.layout();
}

void check_ranks_agree(const Module& model, const DeviceMesh& mesh, const UpdateRule& rule,
                       const TrainerOptions& options) {
  std::string parameters;
  for (const auto& [name, parameter] : model.named_parameters()) {
    parameters += fmt::format("{} {}{}\n", name, to_string(parameter.shape()), parameter.frozen() ? " frozen" : "");
  }
  check_same_on_all_ranks(mesh, "the model", parameters);
  const auto [lr, decay] = std::visit([](const auto& r) { return std::pair(r.lr, r.weight_decay); }, rule);
  check_same_on_all_ranks(
      mesh, "the trainer's options",
      fmt::format("dtype {}\nseed {}\nmicro_batch {}\nclip {}\nlr {}\nweight_decay {}\n", name_of(options.dtype),
                  options.seed, options.micro_batch, options.optimizer.clip, lr, decay));
}

}  // namespace

Trainer::Trainer(Module& model, const DeviceMesh& mesh, const UpdateRule& rule, LossFunction loss,
                 TrainerOptions options)
    : model_(model),
      mesh_(mesh.root()),
      loss_(std::move(loss)),
      options_(std::move(options)),
      optimizer_(materialized(model, mesh, options_), rule, options_.optimizer),
      partial_totals_(Tensor::zeros(mesh.device(), {kTotals}, DType::f32)),
      totals_(Tensor::zeros(mesh.device(), {kTotals}, DType::f32)) {
  check(options_.micro_batch >= 0, "Trainer: micro_batch can't be negative, but is {}.", options_.micro_batch);
  check_ranks_agree(model, mesh_, rule, options_);
}

void Trainer::emit_micro_batch(const Batch& input, bool training, bool first) {
  const Loss loss = loss_(input);
  check(loss.sum && loss.count && loss.sum.ndim() == 0 && loss.count.ndim() == 0,
        "Trainer: the loss function must return a sum and a count that are both scalars.");
  if (training) loss.sum.backward();

  // Kept partial on every axis, the totals need no communication until the step ends.
  const Layout partial{.partial = axes_of(mesh_)};
  const Access access = first ? Access::write : Access::accumulate;
  relocate(mesh_,
           {Move{loss.sum.to_local(), {}, loss.sum.layout(), partial, {total(partial_totals_, kSum), access}},
            Move{loss.count.to_local(), {}, loss.count.layout(), partial, {total(partial_totals_, kCount), access}}});
}

void Trainer::emit_finish(bool training) {
  const ContextGuard context(mesh_.device().recorder(), "loss");
  const Layout replicated = Layout::replicated(1);
  relocate(mesh_, Move{partial_totals_, {kTotals}, {replicated.dims, axes_of(mesh_)}, replicated, write_to(totals_)});
  if (training) optimizer_.step(DTensor(total(totals_, kCount), mesh_, {}, {}));
}

std::vector<Trainer::Segment> Trainer::record(const Batch& batch, bool training) {
  const std::vector<Named<Parameter>> parameters = model_.named_parameters();
  const auto postpone_reduction = [&](bool postpone) {
    for (const auto& named : parameters) named.item.state().postpone_reduction = postpone;
  };
  const auto reset_gradients = [&] {
    postpone_reduction(false);
    if (training) std::ranges::for_each(parameters, &Parameter::zero_grad, &Named<Parameter>::item);
  };
  reset_gradients();
  const ScopeExit on_failure_too(reset_gradients);

  std::vector<Segment> segments;
  const auto add = [&](std::string name, const Batch& input, const std::function<void()>& body) {
    Device& device = mesh_.device();
    segments.push_back(
        {std::move(name), input, 1, std::make_unique<Executable>(device, device.recorder().record(body))});
  };
  // The first micro-batch writes the gradients and later ones add to them, so there are at most three programs.
  const std::vector<int64_t> sizes = micro_batch_sizes(batch, options_.micro_batch);
  for (size_t i = 0; i < sizes.size(); ++i) {
    const bool last = i + 1 == sizes.size();
    if (i > 1 && sizes[i] == sizes[i - 1] && (!last || options_.reduce_every_micro_batch)) {
      ++segments.back().repeats;
      continue;
    }
    postpone_reduction(!last && !options_.reduce_every_micro_batch);
    const Batch input = batch_like(batch, sizes[i]);
    add(fmt::format("micro-batch {}", i + 1), input, [&] { emit_micro_batch(input, training, i == 0); });
  }
  add("update", {}, [&] { emit_finish(training); });
  return segments;
}

const Trainer::Recording& Trainer::recording_for(const Batch& batch, bool training) {
  for (const Recording& recording : recordings_) {
    const Batch& example = recording.example;
    if (recording.training == training && alike(example.tokens, batch.tokens) &&
        alike(example.targets, batch.targets)) {
      return recording;
    }
  }
  const Recording& recording = recordings_.emplace_back(Recording{batch, training, record(batch, training)});
  for (const Segment& segment : recording.segments) {
    check_same_collectives(mesh_, segment.executable->program());
    arena_bytes_ = std::max(arena_bytes_, segment.executable->arena_bytes());
  }
  bound_ = false;
  return recording;
}

void Trainer::bind_arena() {
  const auto bind_all = [&](const std::shared_ptr<std::byte>& arena) {
    for (const Recording& recording : recordings_) {
      for (const Segment& segment : recording.segments) segment.executable->bind(arena, options_.poison_memory);
    }
  };
  // The old arena goes first, so that the two never add up.
  bind_all(nullptr);
  bind_all(mesh_.device().allocate(arena_bytes_));
  bound_ = true;
}

StepResult Trainer::run(const Batch& given, bool training) {
  const Batch batch = by_sample(given);
  const Recording& recording = recording_for(batch, training);
  if (!bound_) bind_arena();

  int64_t next_sample = 0;
  for (const Segment& segment : recording.segments) {
    for (int64_t i = 0; i < segment.repeats; ++i) {
      if (segment.input.tokens) next_sample = copy_samples(batch, next_sample, segment.input);
      segment.executable->run();
    }
  }

  float totals[kTotals];
  mesh_.device().download(totals, totals_.data(), sizeof totals);
  const Optimizer::Report report = training ? optimizer_.report() : Optimizer::Report{};
  return {.loss = totals[kCount] > 0 ? static_cast<double>(totals[kSum]) / totals[kCount] : 0,
          .count = std::llround(totals[kCount]),
          .grad_norm = report.grad_norm,
          .updated = report.updated};
}

StateDict Trainer::state_dict() const {
  StateDict state = model_.state_dict();
  state.merge(optimizer_.state_dict());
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
