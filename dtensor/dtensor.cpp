#include "weft/dtensor/dtensor.h"

#include <algorithm>

#include "weft/dtensor/emit.h"
#include "weft/dtensor/relocate.h"
#include "weft/dtensor/route.h"
#include "weft/runtime/error.h"
#include "weft/runtime/recipe.h"

namespace weft {

struct DTensor::State {
  /// What `redistribute_shared` last returned.
  struct Shared {
    Shared() = default;
    Shared(const Shared&) = delete;
    Shared& operator=(const Shared&) = delete;
    ~Shared() {
      if (gather) gather->evict();
    }

    uint64_t epoch = 0;
    DTensor value;
    std::shared_ptr<Recipe> gather;
  };

  Tensor local;
  DeviceMesh mesh;
  Shape shape;
  Layout layout;
  Edge edge;
  bool constant = false;
  std::unique_ptr<Shared> shared;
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

const DeviceMesh& DTensor::mesh() const { return state().mesh; }
const Shape& DTensor::shape() const { return state().shape; }
const Layout& DTensor::layout() const { return state().layout; }
const Tensor& DTensor::to_local() const { return state().local; }
const Edge& DTensor::edge() const { return state().edge; }

DTensor& DTensor::mark_constant() {
  state_->constant = true;
  return *this;
}

Placement DTensor::placement(std::string_view axis) const { return layout().placement(mesh()[axis].root_axes(0)[0]); }

Tensor DTensor::full_tensor() const {
  restore(*to_local().buffer());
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
  check(dtype() != DType::i32 || (target.partial | layout().partial) == 0,
        "redistribute: i32 tensors can't be Partial.");
  Edge result;
  if (requires_grad()) {
    result.node = std::make_shared<Node>(mesh().device().recorder(), "redistribute", std::vector{edge()});
    result.node->outputs.emplace_back(mesh(), shape(), edge().gradient().dtype());
    // A term goes back to the source's shards. Where the source has none it stays partial, for its producer to settle.
    result.node->backward = [mesh = mesh(), shape = shape(), source = layout()](Node& node) {
      for (const Gradient::Term& term : node.outputs[0].take_terms()) {
        const Layout to{source.dims, term.layout.partial & ~source.sharded()};
        node.inputs[0].gradient().add(to, relocate(mesh, Move{term.local, shape, term.layout, to}));
      }
    };
  }
  DTensor moved(relocate(mesh(), Move{to_local(), shape(), layout(), target}), mesh(), shape(), target, result);
  moved.state_->constant = state_->constant;
  return moved;
}

DTensor DTensor::redistribute_shared(const Layout& target) const {
  if (target == layout() || !state_->constant) return redistribute(target);
  Recorder& recorder = mesh().device().recorder();
  auto& shared = state_->shared;
  if (shared && shared->epoch == recorder.epoch() && shared->value.layout() == target) return shared->value;

  shared = std::make_unique<State::Shared>();
  const std::vector<Hop> hops = route(mesh().shape(), shape(), layout(), target);
  if (!hops.empty() && std::ranges::all_of(hops, [](const Hop& hop) { return hop.kind == Hop::Kind::all_gather; })) {
    const ContextGuard context(recorder, Overlap::prefetch);
    shared->gather = Recipe::note(recorder, [&] { shared->value = redistribute(target); });
  } else {
    shared->value = redistribute(target);
  }
  shared->epoch = recorder.epoch();
  return shared->value;
}

DTensor DTensor::detach(bool requires_grad) const {
  Edge leaf;
  if (requires_grad) {
    check(dtype() != DType::i32, "detach: an i32 tensor can't have a gradient.");
    leaf.node = std::make_shared<Node>(mesh().device().recorder(), "leaf", std::vector<Edge>{});
    leaf.node->outputs.emplace_back(mesh(), shape(), dtype());
  }
  return {to_local(), mesh(), shape(), layout(), leaf};
}

DTensor DTensor::grad() const {
  check(requires_grad() && !edge().node->backward && !edge().node->spent,
        "grad: only a leaf keeps its gradient; make one with detach(true), or ask a Parameter.");
  const Layout settled{layout().dims};
  const Tensor total = edge().gradient().take(settled);
  edge().gradient().add(settled, total);
  return {total, mesh(), shape(), settled};
}

void DTensor::backward(const DTensor& gradient) const {
  check(requires_grad(), "backward: this tensor depends on nothing that needs a gradient.");
  check(!edge().node->spent, "backward: this tensor's tape has been run already; compute it again.");
  if (gradient) {
    check(gradient.shape() == shape(), "backward: the gradient has shape {}, but the tensor {}.",
          to_string(gradient.shape()), to_string(shape()));
    emit_copy(mesh(), gradient.to_local(), edge().gradient().destination(gradient.layout()));
  } else {
    check(product(shape()) == 1, "backward: a tensor of shape {} needs a gradient; pass one, or sum it first.",
          to_string(shape()));
    emit_map(mesh(), "seed", formulas::Fill{1}, {edge().gradient().destination({layout().dims})});
  }
  run_backward(mesh().device().recorder(), edge());
}

}  // namespace weft
