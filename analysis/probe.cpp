#include "weft/analysis/probe.h"

#include <algorithm>

#include "weft/analysis/cuts.h"
#include "weft/nn/parameter_state.h"
#include "weft/runtime/error.h"
#include "weft/runtime/scope_exit.h"

namespace weft::detail {

Probe::Probe(Trainer& trainer, const Batch& batch, const Choices* leader) : mesh_(batch.mesh()), leader_(leader) {
  Recorder& recorder = mesh_.device().recorder();
  trainer.forget_programs();
  const ScopeExit leave([&] {
    recorder.set_op_observer(nullptr);
    trainer.forget_programs();
  });
  recorder.set_op_observer(this);
  const StepResult result = trainer.step(batch);

  // The update leaves the gradients in memory.
  for (const auto& [name, parameter] : trainer.model().named_parameters()) {
    const ParameterState& state = parameter.state();
    if (state.frozen || !state.owned_here(mesh_)) continue;
    const std::string module = '.' + name.substr(0, name.rfind('.') + 1);
    emit_reading({.tensor = "the reduced gradient", .path = name, .shape = state.shape, .id = name, .family = module},
                 state.grad.local, state.master_layout());
  }
  for (const auto& [name, value] : {std::pair{"the loss", result.loss}, {"the gradient's norm", result.grad_norm}}) {
    CountSketch sketch;
    sketch.add(0, value);
    add_reading({.tensor = name, .id = name}, sketch, {});
  }
}

double Probe::rounding() const {
  constexpr double kF32Rounding = 2e-4, kBf16Rounding = 0.1;
  return std::ranges::count(sites_, DType::bf16, &Site::dtype) > 0 ? kBf16Rounding : kF32Rounding;
}

void Probe::observe(const OpCall& op, std::vector<Edge>& inputs) {
  const Recorder& recorder = mesh_.device().recorder();
  if (std::exchange(forward_pass_, recorder.forward_pass()) != recorder.forward_pass()) outputs_so_far_.clear();
  // Outputs are counted, not calls: one call of `linear` on one device may be two on a mesh.
  const auto &input_ports = op.sharding().inputs, &output_ports = op.sharding().outputs;
  const size_t first = std::exchange(outputs_so_far_[op.name()], outputs_so_far_[op.name()] + output_ports.size());

  Site site{.op = op.name(), .path = recorder.context().scope, .source = recorder.context().source};
  for (size_t i = 0; i < output_ports.size(); ++i) {
    site.tensor = output_ports.size() > 1 ? fmt::format("output {}", i) : "the output";
    site.shape = output_ports[i].shape;
    site.id = fmt::format("{} {}", op.name(), first + i);
    if (is_choice(op)) emit_choice(site, op);
    emit_reading(site, op.outputs()[i], output_ports[i].layout);
  }
  site.family = fmt::format("{} {}+{}", op.name(), first, output_ports.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    site.tensor = fmt::format("the gradient of input {}", i);
    site.shape = input_ports[i].shape;
    site.id = fmt::format("{} {}", site.family, i);
    if (inputs[i]) inputs[i] = tap(inputs[i], site, input_ports[i].gradient);
  }
}

Edge Probe::tap(const Edge& edge, const Site& site, const Layout& layout) {
  const auto node = std::make_shared<Node>(mesh_.device().recorder(), "probe", std::vector{edge});
  node->outputs.emplace_back(mesh_, site.shape, edge.gradient().dtype());
  node->backward = [this, site, layout](Node& self) {
    const Tensor gradient = self.outputs[0].take(layout);
    emit_reading(site, gradient, layout);
    self.inputs[0].gradient().add(layout, gradient);
  };
  return {node};
}

void Probe::emit_choice(const Site& site, const OpCall& op) {
  Recorder& recorder = mesh_.device().recorder();
  if (leader_ == nullptr) {
    const std::vector<Range> ranges = ranges_of(site, op.sharding().outputs[0].layout);
    const auto note = [this, site, ranges](std::span<const View> views) {
      choices_.add(mesh_.device(), key_of(site), views[0], site.shape, ranges);
    };
    return recorder.emit({.name = "probe", .run = note}, std::vector<Operand>{op.outputs()[0]});
  }
  const auto follow = [this, site](std::span<const View> views) {
    const View& scores = views[0];
    const CountSketch own =
        CountSketch::of(mesh_.device(), scores, {scores.rows, scores.cols}, {{0, scores.rows}, {0, scores.cols}});
    const size_t key = choice_keys_.try_emplace({site.id, own.sums}, key_of(site)).first->second;
    leader_->settle_ties(mesh_.device(), key, scores, views[1], rounding());
  };
  recorder.emit({.name = "probe", .run = follow}, std::vector<Operand>{op.input(0), add_to(op.outputs()[0])});
}

size_t Probe::key_of(const Site& site) {
  return std::hash<std::string>()(fmt::format("{} {} {}", site.id, to_string(site.shape), times_read_[site.id]));
}

std::vector<Range> Probe::ranges_of(const Site& site, const Layout& layout) const {
  std::vector<Range> ranges(site.shape.size());
  for (size_t dim = 0; dim < ranges.size(); ++dim) ranges[dim] = layout.local_range(mesh_, site.shape, dim);
  return ranges;
}

void Probe::emit_reading(const Site& site, const Tensor& local, const Layout& layout) {
  const auto read = [this, site = site, layout](std::span<const View> views) mutable {
    site.dtype = views[0].dtype;
    add_reading(site, CountSketch::of(mesh_.device(), views[0], site.shape, ranges_of(site, layout)), layout);
  };
  mesh_.device().recorder().emit({.name = "probe", .run = read}, std::vector<Operand>{local});
}

void Probe::add_reading(Site site, const CountSketch& sketch, const Layout& layout) {
  Reading& reading = readings_.emplace_back(
      Reading{key_of(site), first_along(mesh_.shape(), mesh_.rank(), layout.sharded() | layout.partial), sketch});
  to_string(layout, mesh_).copy(reading.layout, sizeof reading.layout - 1);
  ++times_read_[site.id];
  sites_.push_back(std::move(site));
}

}  // namespace weft::detail
