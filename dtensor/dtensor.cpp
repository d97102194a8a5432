#include "weft/dtensor/dtensor.h"

#include <algorithm>

#include "weft/dtensor/backward_pass.h"
#include "weft/dtensor/emit.h"
#include "weft/dtensor/relocate.h"
#include "weft/dtensor/route.h"
#include "weft/runtime/error.h"
#include "weft/runtime/rematerializer.h"

namespace weft {

using namespace detail;

struct DTensor::State {
  Tensor local;
  DeviceMesh mesh;
  Shape shape;
  Layout layout;
  Edge edge;
  bool constant = false;
  uint64_t serial = mesh.device().recorder().next_serial();
  uint64_t value_id = serial;
  std::string name;
  DTensor exact_count;
  std::vector<DTensor> shared;  ///< What `redistribute_shared` has returned, one for each layout.
  uint64_t shared_pass = 0;     ///< The forward pass in which it did.
};

DTensor::DTensor(Tensor local, const DeviceMesh& mesh, Shape shape, Layout layout, Edge edge)
    : state_(std::make_shared<State>(
          State{std::move(local), mesh.root(), std::move(shape), std::move(layout), std::move(edge)})) {
  const State& s = *state_;
  if (s.layout.dims.size() != s.shape.size() || s.local.shape() != s.layout.local_shape(mesh, s.shape)) {
    fail("rank {} has a local tensor of shape {}, which is not its part of {} with {}.", s.mesh.rank(),
         to_string(s.local.shape()), to_string(s.shape), to_string(s.layout, mesh));
  }
}

const DTensor::State& DTensor::state() const {
  check(state_ != nullptr, "this DTensor is null: it was default-constructed and never assigned.");
  return *state_;
}

const DTensor::State& DTensor::used() const {
  if (UseObserver* observer = state().mesh.device().recorder().use_observer()) observer->observe_use(*this);
  return *state_;
}

const DeviceMesh& DTensor::mesh() const { return state().mesh; }
const Shape& DTensor::shape() const { return state().shape; }
const Layout& DTensor::layout() const { return state().layout; }
const Tensor& DTensor::to_local() const { return used().local; }
DType DTensor::dtype() const { return state().local.dtype(); }
const Edge& DTensor::edge() const { return used().edge; }
bool DTensor::requires_grad() const { return static_cast<bool>(state().edge); }
uint64_t DTensor::serial() const { return state().serial; }
const std::string& DTensor::name() const { return state().name; }
uint64_t DTensor::value_id() const { return state().value_id; }

const DTensor& DTensor::exact_count() const { return state().exact_count; }

DTensor& DTensor::set_exact_count(DTensor exact) {
  state_->exact_count = std::move(exact);
  return *this;
}

DTensor& DTensor::set_name(std::string name) {
  state();
  state_->name = std::move(name);
  return *this;
}

DTensor DTensor::alias() const { return {to_local(), mesh(), shape(), layout(), edge()}; }

std::pair<Tensor, Edge> DTensor::rebind(std::pair<Tensor, Edge> contents) const {
  state_->shared.clear();
  return {std::exchange(state_->local, std::move(contents.first)),
          std::exchange(state_->edge, std::move(contents.second))};
}

DTensor& DTensor::mark_constant() {
  state_->constant = true;
  return *this;
}

Placement DTensor::placement(std::string_view axis) const { return layout().placement(mesh()[axis].root_axes(0)[0]); }

Tensor DTensor::full_tensor() const {
  Buffer& buffer = *to_local().buffer();
  check(!buffer.refill || !buffer.refill->inputs_have_changed(),
        "full_tensor: this tensor was resharded or left for recompute, and the weights have changed since. Read it "
        "before the optimizer's step.");
  restore(buffer);
  // Often only rank 0 goes on to use the result, to log it.
  const ContextGuard context(mesh().device().recorder(), ContextGuard::Required{});
  return relocate(mesh(), Move{to_local(), shape(), layout(), Layout::replicated(ndim())});
}

float DTensor::item() const {
  check(product(shape()) == 1, "item: the tensor has shape {}, not one element; use full_tensor().values().",
        to_string(shape()));
  return full_tensor().values().front();
}

DTensor DTensor::redistribute(const DeviceMesh& mesh, const std::vector<Placement>& placements,
                              std::source_location source) const {
  check(mesh.shares_root_with(this->mesh()), "redistribute: the mesh {} is no slice of the tensor's mesh.",
        to_string(mesh.shape()));
  Recorder& recorder = mesh.device().recorder();
  const ContextGuard context(recorder, recorder.context().scope, source);
  return redistribute(layout().with(mesh, placements));
}

DTensor DTensor::redistribute(const Layout& target) const {
  if (target == layout()) return *this;
  Edge result;
  if (requires_grad()) {
    result.node = std::make_shared<Node>(mesh().device().recorder(), "redistribute", std::vector{edge()});
    result.node->outputs.emplace_back(mesh(), shape(), edge().gradient().dtype());
    // Each term of the gradient is sharded as the source was, so the backward pass of an all-gather is a
    // reduce-scatter. On other axes a partial term stays partial: the op that made the source reduces it if it must.
    result.node->backward = [mesh = mesh(), shape = shape(), source = layout()](Node& node) {
      for (const Gradient::Term& term : node.outputs[0].take_terms()) {
        const Layout to{source.dims, term.layout.partial & ~source.sharded()};
        node.inputs[0].gradient().add(to, relocate(mesh, Move{term.local, shape, term.layout, to}));
      }
    };
  }
  DTensor moved(relocate(mesh(), Move{to_local(), shape(), layout(), target}), mesh(), shape(), target, result);
  moved.state_->constant = state_->constant;
  moved.state_->value_id = value_id();
  moved.state_->name = name();
  return moved;
}

DTensor DTensor::find_shared(const Layout& target) const {
  const uint64_t pass = used().mesh.device().recorder().forward_pass();
  if (std::exchange(state_->shared_pass, pass) != pass) state_->shared.clear();
  const auto found = std::ranges::find(state_->shared, target, &DTensor::layout);
  return found == state_->shared.end() ? DTensor{} : *found;
}

DTensor DTensor::share(const Layout& target, bool filled_by_caller) const {
  Recorder& recorder = mesh().device().recorder();
  const std::vector<Hop> hops = route(mesh().shape(), shape(), layout(), target);
  DTensor result;
  if (!hops.empty() && std::ranges::all_of(hops, [](const Hop& hop) { return hop.kind == Hop::Kind::all_gather; })) {
    const ContextGuard context(recorder, Overlap::prefetch);
    const auto mode = filled_by_caller ? Rematerializer::Mode::silent : Rematerializer::Mode::all;
    const auto gather = Rematerializer::capture(recorder, [&] { result = redistribute(target); }, mode);
    if (state_->constant) result.to_local().buffer()->gather = gather;
  } else {
    result = redistribute(target);
  }
  // Only the result of an op is sure to stay as it is, so nothing else may be shared or gathered again.
  if (state_->constant) state_->shared.push_back(result);
  return result;
}

namespace {

DTensor keep_if_gathered(DTensor tensor) {
  const std::shared_ptr<Buffer>& buffer = tensor.to_local().buffer();
  if (buffer->gather) buffer->device->recorder().keep_gather(buffer);
  return tensor;
}

}  // namespace

DTensor DTensor::redistribute_shared(const Layout& target) const {
  if (target == layout() || !state_->constant) return redistribute(target);
  const DTensor found = find_shared(target);
  return keep_if_gathered(found ? found : share(target, false));
}

DTensor DTensor::reserve_gather(const Layout& target) const {
  return find_shared(target) ? DTensor{} : keep_if_gathered(share(target, true));
}

DTensor DTensor::detach(bool requires_grad) const {
  Edge leaf;
  if (requires_grad) {
    check(dtype() != DType::i32, "detach: an i32 tensor can't have a gradient.");
    leaf.node = std::make_shared<Node>(mesh().device().recorder(), "leaf", std::vector<Edge>{});
    leaf.node->outputs.emplace_back(mesh(), shape(), dtype());
  }
  DTensor detached(to_local(), mesh(), shape(), layout(), leaf);
  detached.state_->value_id = value_id();
  return detached;
}

DTensor DTensor::grad() const {
  check(requires_grad() && !edge().node->backward && !edge().node->spent,
        "grad: only a leaf keeps its gradient; make one with detach(true), or ask a Parameter.");
  const Layout settled{layout().dims};
  const Tensor total = edge().gradient().take(settled);
  edge().gradient().add(settled, total);
  return {total, mesh(), shape(), settled};
}

void DTensor::backward(const DTensor& gradient) const { weft::backward({{*this, gradient}}); }

std::vector<Edge> detail::seed_gradients(const std::vector<BackwardRoot>& roots) {
  check(!roots.empty(), "backward: it needs at least one tensor to start from.");
  const DeviceMesh& mesh = roots[0].value.mesh();
  Recorder& recorder = mesh.device().recorder();
  check(recorder.uncollected_loss().empty(),
        "backward: the model added the loss \"{}\", but nothing collected it. Outside a Trainer, make a LossTerms "
        "before the forward pass.",
        recorder.uncollected_loss());
  for (const auto& [value, gradient] : roots) {
    check(value.requires_grad(), "backward: this tensor depends on nothing that needs a gradient.");
    check(!value.edge().node->spent, "backward: this tensor's tape has been run already; compute it again.");
    if (gradient) {
      check(gradient.shape() == value.shape(), "backward: the gradient has shape {}, but the tensor {}.",
            to_string(gradient.shape()), to_string(value.shape()));
    } else {
      check(product(value.shape()) == 1, "backward: a tensor of shape {} needs a gradient; pass one, or sum it first.",
            to_string(value.shape()));
    }
  }
  std::vector<Edge> edges;
  for (const auto& [value, gradient] : roots) {
    Gradient& seeded = edges.emplace_back(value.edge()).gradient();
    if (gradient) {
      emit_copy(mesh, gradient.to_local(), seeded.destination(gradient.layout()));
    } else {
      emit_map(mesh, "seed", formulas::Fill{1}, {seeded.destination({value.layout().dims})});
    }
  }
  return edges;
}

void backward(const std::vector<BackwardRoot>& roots) {
  const std::vector<Edge> edges = seed_gradients(roots);
  run_backward(roots[0].value.mesh().device().recorder(), edges);
}

std::string detail::describe_input(size_t index, const DTensor& input) {
  return fmt::format("input {}{}", index, input.name().empty() ? "" : fmt::format(" (\"{}\")", input.name()));
}

}  // namespace weft
