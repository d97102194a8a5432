#include "weft/analysis/probe.h"

#include "weft/analysis/cuts.h"
#include "weft/nn/parameter_state.h"
#include "weft/runtime/error.h"
#include "weft/runtime/scope_exit.h"

namespace weft::detail {

Probe::Probe(Trainer& trainer, const Batch& batch) : mesh_(batch.mesh()) {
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

void Probe::emit_reading(const Site& site, const Tensor& local, const Layout& layout) {
  const auto read = [this, site = site, layout](std::span<const View> views) mutable {
    std::vector<Range> ranges(site.shape.size());
    for (size_t dim = 0; dim < ranges.size(); ++dim) ranges[dim] = layout.local_range(mesh_, site.shape, dim);
    site.dtype = views[0].dtype;
    add_reading(site, CountSketch::of(mesh_.device(), views[0], site.shape, ranges), layout);
  };
  mesh_.device().recorder().emit({.name = "probe", .run = read}, std::vector<Operand>{local});
}

void Probe::add_reading(Site site, const CountSketch& sketch, const Layout& layout) {
  const int micro_batch = times_read_[site.id]++;
  const std::string key = fmt::format("{} {} {}", site.id, to_string(site.shape), micro_batch);
  Reading& reading = readings_.emplace_back(
      Reading{std::hash<std::string>()(key),
              first_along(mesh_.shape(), mesh_.rank(), layout.sharded() | layout.partial), sketch});
  to_string(layout, mesh_).copy(reading.layout, sizeof reading.layout - 1);
  sites_.push_back(std::move(site));
}

}  // namespace weft::detail
