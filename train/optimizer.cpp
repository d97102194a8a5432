#include "weft/train/optimizer.h"

#include <algorithm>

#include "weft/dtensor/emit.h"
#include "weft/nn/parameter_state.h"
#include "weft/runtime/error.h"

namespace weft {

using namespace detail;

namespace {

void check_range(const char* name, double value, double below = INFINITY) {
  check(value >= 0 && value < below, "Optimizer: {} must be at least 0 and below {}, but is {}.", name, below, value);
}

float rate(double beta) { return static_cast<float>(1 - beta); }

}  // namespace

std::vector<std::string> moment_names(const UpdateRule& rule) {
  if (const auto* adamw = std::get_if<AdamW>(&rule)) {
    check_range("beta1", adamw->beta1, 1);
    check_range("beta2", adamw->beta2, 1);
    check(static_cast<float>(adamw->epsilon) > 0, "Optimizer: epsilon must be positive, but is {}.", adamw->epsilon);
    return {"exp_avg", "exp_avg_sq"};
  }
  check_range("momentum", std::get<Sgd>(rule).momentum, 1);
  return std::get<Sgd>(rule).momentum > 0 ? std::vector<std::string>{"momentum"} : std::vector<std::string>{};
}

std::string to_string(const UpdateRule& rule, const OptimizerOptions& options) {
  std::string text =
      std::visit([](const auto& r) { return fmt::format("lr {}\nweight_decay {}\n", r.lr, r.weight_decay); }, rule);
  const auto* adamw = std::get_if<AdamW>(&rule);
  text += adamw ? fmt::format("betas {} {}\nepsilon {}\n", adamw->beta1, adamw->beta2, adamw->epsilon)
                : fmt::format("momentum {}\n", std::get<Sgd>(rule).momentum);
  for (const auto& [pattern, lr_scale, decay] : options.groups) {
    text += fmt::format("group {} {} {}\n", pattern, lr_scale, decay ? std::to_string(*decay) : "default");
  }
  return text + fmt::format("clip {}\n", options.clip);
}

Optimizer::Optimizer(const Module& model, const UpdateRule& rule, const OptimizerOptions& options)
    : rule_(rule), clip_(options.clip) {
  check(options.clip > 0, "Optimizer: clip must be positive, or INFINITY for none, but is {}.", options.clip);
  const std::vector<Named<Parameter>> parameters = model.named_parameters();
  for (const ParameterGroup& group : options.groups) {
    check(std::ranges::any_of(parameters, [&](const auto& named) { return path_matches(group.pattern, named.name); }),
          "Optimizer: the group \"{}\" matches no parameter; \"**.bias\" is an example that matches at any depth.",
          group.pattern);
    check_range("lr_scale", group.lr_scale);
  }

  const double default_decay = std::visit([](const auto& settings) { return settings.weight_decay; }, rule);
  for (const auto& named : parameters) {
    if (named.item.frozen()) continue;
    mesh_ = named.item.master().mesh();
    const auto found = std::ranges::find_if(options.groups,
                                            [&](const auto& group) { return path_matches(group.pattern, named.name); });
    const ParameterGroup group = found == options.groups.end() ? ParameterGroup{} : *found;
    const double decay = group.weight_decay.value_or(named.item.shape().size() > 1 ? default_decay : 0);
    check_range("weight_decay", decay);
    entries_.push_back({named.name, named.item, 0, static_cast<float>(group.lr_scale), static_cast<float>(decay)});
  }
  check(!entries_.empty(), "Optimizer: the model has no parameters to train: none is registered, or all are frozen.");

  std::ranges::stable_sort(entries_, {}, [](const Entry& entry) { return entry.parameter.state().is_vector(); });
  int64_t size = 0;
  for (Entry& entry : entries_) entry.offset = std::exchange(size, size + entry.parameter.state().span.size());
  for (const std::string& name : moment_names(rule))
    moments_.push_back({name, Tensor::zeros(mesh_.device(), {size}, DType::f32)});
  scalars_ = Tensor::zeros(mesh_.device(), {kScalars}, DType::f32);
  set_learning_rate(std::visit([](const auto& settings) { return settings.lr; }, rule));
}

void Optimizer::set_learning_rate(double lr) {
  const auto value = static_cast<float>(lr);
  check_range("the learning rate", value);
  mesh_.device().upload(scalars_.data() + kLearningRate * sizeof value, &value, sizeof value);
}

template <class Key>
std::vector<Optimizer::Run> Optimizer::runs_by(Key key) const {
  std::vector<Run> runs;
  const Entry* previous = nullptr;
  for (const Entry& entry : entries_) {
    const ParameterState& state = entry.parameter.state();
    if (!state.grad.filled) continue;
    if (previous && previous + 1 == &entry && previous->parameter.state().slabs == state.slabs &&
        runs.back().span.end == state.span.begin && key(*previous) == key(entry)) {
      runs.back().span.end = state.span.end;
    } else {
      runs.push_back({&entry, state.span});
    }
    previous = &entry;
  }
  return runs;
}

void Optimizer::emit_clipping(const DTensor& count) const {
  // Of the ranks that hold copies of a gradient, only the first counts it.
  const AxisSet everywhere = axes_of(mesh_);
  const auto counts_here = [&](const Entry& entry) {
    return is_first_on(mesh_, everywhere & ~entry.parameter.state().master_layout().sharded());
  };
  const Tensor squares = Tensor::empty(mesh_.device(), {}, DType::f32);
  emit_map(mesh_, "zero", formulas::Fill{}, {write_to(squares)});
  for (const Run& run : runs_by(counts_here)) {
    const Tensor grads = run.first->parameter.state().slabs->grad.slice(run.span);
    emit_sum(mesh_, counts_here(*run.first) ? grads : grads.slice({}), add_to(squares), {.squares = true});
  }

  const Tensor divisor = count ? count.full_tensor() : Tensor::empty(mesh_.device(), {}, DType::f32);
  if (!count) emit_map(mesh_, "one", formulas::Fill{1}, {write_to(divisor)});
  emit_map(mesh_, "clip", formulas::ClipGradients{static_cast<float>(clip_)},
           {DTensor(squares, mesh_, {}, {.partial = everywhere}).full_tensor(), divisor, write_to(scalar(kGradNorm)),
            write_to(scalar(kGradScale))});
}

void Optimizer::emit_update(const Run& run) const {
  const Entry& entry = *run.first;
  const Slabs& slabs = *entry.parameter.state().slabs;
  const Tensor weight = slabs.master.slice(run.span), grad = slabs.grad.slice(run.span);
  const Tensor copy = slabs.compute.dtype() == DType::f32 ? Tensor{} : slabs.compute.slice(run.span);
  const auto moment = [&](size_t index) {
    return index < moments_.size() ? moments_[index].item.slice({entry.offset, entry.offset + run.span.size()})
                                   : Tensor{};
  };

  if (const auto* adamw = std::get_if<AdamW>(&rule_)) {
    const formulas::AdamWUpdate update{rate(adamw->beta1), rate(adamw->beta2), static_cast<float>(adamw->epsilon),
                                       entry.weight_decay, entry.lr_scale};
    emit_map(mesh_, "adamw", update,
             {weight, grad, moment(0), moment(1), scalar(kLearningRate), scalar(kGradScale), scalar(kCorrection1),
              scalar(kCorrection2), write_to(weight), write_to(moment(0)), write_to(moment(1)), write_to(copy)});
  } else {
    const formulas::SgdUpdate update{static_cast<float>(std::get<Sgd>(rule_).momentum), entry.weight_decay,
                                     entry.lr_scale};
    emit_map(mesh_, "sgd", update,
             {weight, grad, moment(0) ? moment(0) : scalar(kZero), scalar(kLearningRate), scalar(kGradScale),
              write_to(weight), write_to(moment(0)), write_to(copy)});
  }
}

void Optimizer::step(const DTensor& count) {
  Recorder& recorder = mesh_.device().recorder();
  const ContextGuard context(recorder, "optimizer");
  for (const Entry& entry : entries_) entry.parameter.state().slabs->sync(mesh_);
  emit_clipping(count);
  if (const auto* adamw = std::get_if<AdamW>(&rule_)) {
    emit_map(mesh_, "adamw.corrections", formulas::AdamWCorrections{rate(adamw->beta1), rate(adamw->beta2)},
             {scalar(kCorrection1), scalar(kCorrection2), scalar(kGradScale), write_to(scalar(kCorrection1)),
              write_to(scalar(kCorrection2))});
  }
  for (const Run& run : runs_by([](const Entry& entry) { return std::pair{entry.lr_scale, entry.weight_decay}; })) {
    emit_update(run);
  }
  for (const Entry& entry : entries_) {
    entry.parameter.zero_grad();
    ++entry.parameter.state().version;
    if (!recorder.recording()) entry.parameter.state().slabs->mark_updated();
  }
}

Optimizer::Report Optimizer::report() const {
  float values[kScalars];
  mesh_.device().download(values, scalars_.data(), sizeof values);
  return {values[kGradNorm], values[kGradScale] > 0};
}

StateDict Optimizer::state_dict() const {
  StateDict tensors;
  for (const auto& [name, slab] : moments_) {
    for (const Entry& entry : entries_) {
      const ParameterState& state = entry.parameter.state();
      const Tensor local = slab_view(slab, entry.offset, state.master.shape());
      tensors[name + '/' + entry.name] = DTensor(local, mesh_, state.shape, state.master_layout());
    }
  }
  if (std::holds_alternative<AdamW>(rule_)) {
    const Tensor corrections = scalars_.slice({kCorrection1, kCorrection2 + 1});
    tensors["bias_corrections"] = DTensor(corrections, mesh_, {2}, Layout::replicated(1));
  }
  return tensors;
}

}  // namespace weft
