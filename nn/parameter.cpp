#include "weft/nn/parameter.h"

#include <algorithm>

#include "weft/dtensor/op.h"
#include "weft/dtensor/quantized.h"
#include "weft/nn/parameter_state.h"
#include "weft/nn/parameter_unit.h"
#include "weft/runtime/error.h"

namespace weft {

using namespace detail;

namespace {

const ParameterState& state_with_memory(const Parameter& parameter) {
  const ParameterState& state = parameter.state();
  // Placeholders will do while a pipeline finds out where its parameters belong.
  check(static_cast<bool>(state.compute),
        "a parameter of shape {} has no memory: register it with its module, then call materialize or make a Trainer.",
        to_string(state.shape));
  return state;
}

/// Appends the part of the row-major `block`, whose dimensions are those from `dim` on, that `tensor` has here.
void append_local(const DTensor& tensor, size_t dim, std::span<const float> block, std::vector<float>& local) {
  if (dim == tensor.ndim()) return local.push_back(block[0]);
  const auto [begin, end] = tensor.local_range(dim);
  const int64_t inner = product(std::span(tensor.shape()).subspan(dim + 1));
  if (dim + 1 == tensor.ndim()) {
    local.insert(local.end(), block.begin() + begin, block.begin() + end);
    return;
  }
  for (int64_t i = begin; i < end; ++i) append_local(tensor, dim + 1, block.subspan(i * inner, inner), local);
}

}  // namespace

Parameter::Parameter(Shape shape, Init init) : shared_(std::make_shared<Shared>()) {
  check(std::ranges::all_of(shape, [](int64_t extent) { return extent > 0; }), "no parameter can have the shape {}.",
        to_string(shape));
  const Layout replicated = Layout::replicated(shape.size());
  shared_->state = std::make_shared<ParameterState>(ParameterState{{std::move(shape), replicated, replicated}});
  shared_->state->init = init;
}

ParameterState& Parameter::state() const {
  check(shared_ != nullptr, "this Parameter is absent: it was default-constructed and never assigned.");
  return *shared_->state;
}

const std::shared_ptr<ParameterUnit>& Parameter::unit() const { return shared_->unit; }
const Shape& Parameter::shape() const { return state().shape; }

void Parameter::shard(const DeviceMesh& mesh, Shard placement) const {
  ParameterState& s = state();
  check(!s.materialized(), "\"{}\" has its memory already; call parallelize_module before materialize.", s.name);
  check(!unit(), "a parameter is in a data-parallel unit already; call parallelize_module first, then fully_shard.");
  const Layout layout = s.layout.with(mesh, {placement});
  check((s.layout.sharded() & axes_of(mesh)) == 0 || layout == s.layout,
        "a parameter would be {}, but is {} already. Tied weights need styles that agree: RowwiseParallel for an "
        "embedding and ColwiseParallel for its head.",
        to_string(layout, mesh), to_string(s.layout, mesh));
  s.layout = s.compute_layout = layout;
}

void Parameter::freeze() const {
  state().frozen = true;
  zero_grad();
}

bool Parameter::frozen() const { return state().frozen; }

GemmDType Parameter::gemm_dtype() const { return state().gemm_dtype; }

DTensor Parameter::value() const {
  DTensor at_hand = gemm_value();
  if (!at_hand || !quantized_behind(at_hand.to_local())) return at_hand;
  const ParameterState& s = state();
  if (!s.is_held_quantized()) return unit()->stored_value(s).redistribute(s.compute_layout).set_name(s.name);
  return DTensor(dequantized(s.mesh, at_hand.to_local()), s.mesh, s.shape, s.compute_layout).set_name(s.name);
}

DTensor Parameter::gemm_value() const {
  if (!shared_) return {};
  const ParameterState& s = state_with_memory(*this);
  Recorder& recorder = s.mesh.device().recorder();
  if (!recorder.stands_in_for_weights()) {
    check(
        s.used_here,
        "pipeline: \"{}\" belongs to stage {}. Another stage can use it only in a step, and then in every micro-batch.",
        s.name, s.stage.value_or(Split{}).owner);
    if (std::exchange(state().read_in_pass, recorder.forward_pass()) != recorder.forward_pass())
      state().read_at = recorder.next_serial();
    // A handle of its own for each call, as a stand-in has, so that all stages count the same tensors at a cut.
    return shared_->unit->value(s).alias().set_name(s.name);
  }
  const Tensor local = Tensor::empty(s.mesh.device(), s.compute_layout.local_shape(s.mesh, s.shape), s.compute.dtype());
  emit_map(s.mesh, kStandIn, formulas::Fill{}, {write_to(local)});
  const DTensor value = DTensor(local, s.mesh, s.shape, s.compute_layout).detach(!s.frozen).set_name(s.name);
  if (OpObserver* observer = recorder.op_observer()) observer->observe_parameter(*this, value);
  return value;
}

DTensor Parameter::master() const {
  const ParameterState& s = state_with_memory(*this);
  return {s.master, s.mesh, s.shape, s.master_layout()};
}

void Parameter::refresh() const {
  const ParameterState& s = state_with_memory(*this);
  if (s.compute.dtype() != s.master.dtype() && s.owned_here(s.mesh)) emit_copy(s.mesh, s.master, write_to(s.compute));
  ++state().version;
  // The tape knows the versions of the other parameters, but nothing on it stands for a frozen one.
  Recorder& recorder = s.mesh.device().recorder();
  if (!s.frozen || s.read_at == 0 || s.read_in_pass != recorder.forward_pass()) return;
  Recorder::Overwritten& known = recorder.overwritten();
  known = {s.name, known.name.empty() ? s.read_at : std::min(known.read_at, s.read_at), recorder.next_serial()};
  state().read_at = state().read_in_pass = 0;
}

void Parameter::assign(std::span<const float> values) const {
  check(std::ssize(values) == product(shape()), "assign: {} values don't fill a parameter of shape {}.", values.size(),
        to_string(shape()));
  std::vector<float> local;
  append_local(master(), 0, values, local);
  overwrite_weight(state().mesh, state().master, [&](const Tensor& master) { master.set_values(local); });
  refresh();
}

void Parameter::assign(const DTensor& value) const {
  const ParameterState& s = state_with_memory(*this);
  check(value.shape() == s.shape, "assign: \"{}\" has the shape {}, but the value {}.", s.name, to_string(s.shape),
        to_string(value.shape()));
  check(value.mesh().shares_root_with(s.mesh), "assign: the value is on another mesh than \"{}\".", s.name);
  Recorder& recorder = s.mesh.device().recorder();
  check(!recorder.recording() || recorder.muted() || s.owned_here(s.mesh),
        "assign: \"{}\" belongs to another pipeline stage; assign to it in its own module, or between steps.", s.name);
  check(!recorder.assignment_sink() || !s.is_held_quantized(),
        "assign: \"{}\" is held in 8 bits alone; assign to it between steps.", s.name);
  if (recorder.assignment_sink()) return recorder.assignment_sink()(*this, value.alias());
  overwrite_weight(s.mesh, s.master, [&](const Tensor& master) {
    relocate(s.mesh, Move{value.to_local(), s.shape, value.layout(), s.master_layout(), write_to(master)});
  });
  refresh();
}

DTensor Parameter::grad() const {
  const ParameterState& s = state_with_memory(*this);
  return s.grad.filled ? DTensor(s.grad.local, s.mesh, s.shape, s.layout) : DTensor{};
}

void Parameter::zero_grad() const {
  state().grad.filled = false;
  for (Accumulator& accumulator : state().unreduced) accumulator.filled = false;
}

}  // namespace weft
