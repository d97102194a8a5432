#include "weft/dtensor/op.h"

#include <algorithm>

#include "weft/runtime/error.h"

namespace weft {

using namespace detail;

std::string detail::describe_shape(const DTensor& tensor) {
  return to_string(tensor.shape()) + (tensor.name().empty() ? "" : fmt::format(" (\"{}\")", tensor.name()));
}

const Tensor& OpBackward::grad(size_t output) {
  if (!taken_[output]) taken_[output] = node_.outputs[output].take(sharding_.outputs[output].gradient);
  return taken_[output];
}

Operand OpBackward::into(size_t input) {
  if (!needs(input)) return {};
  // One kernel can't both write and accumulate into a tensor that it was given as two inputs.
  const Edge& edge = node_.inputs[input];
  return edge.gradient().destination(sharding_.inputs[input].gradient, std::ranges::count(node_.inputs, edge) == 1);
}

Tensor OpBackward::scratch(size_t input, DType dtype) {
  const Sharding::Port& port = sharding_.inputs[input];
  delivered_[input] = needs(input) && node_.inputs[input].gradient().dtype() == dtype;
  if (delivered_[input]) return node_.inputs[input].gradient().destination(port.gradient, false).tensor;
  return Tensor::empty(mesh_.device(), port.layout.local_shape(mesh_, port.shape), dtype);
}

void OpBackward::pass(size_t input, const Tensor& local) {
  if (needs(input) && !delivered_[input]) node_.inputs[input].gradient().add(sharding_.inputs[input].gradient, local);
}

Operand OpBackward::into_output(size_t output) {
  return node_.outputs[output].destination(sharding_.outputs[output].gradient);
}

Gradient::ProductSink OpBackward::product_sink(size_t input) const {
  return needs(input) ? node_.inputs[input].gradient().product_sink(sharding_.inputs[input].gradient) : nullptr;
}

OpCall::OpCall(std::string name, Sharding sharding, const std::vector<DTensor>& inputs)
    : name_(std::move(name)),
      sharding_(std::move(sharding)),
      mesh_(inputs.at(0).mesh()),
      outputs_(sharding_.outputs.size()),
      hints_(sharding_.outputs.size()) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    check(!inputs[i] || inputs[i].mesh().shares_root_with(mesh_), "{}: its inputs are on different meshes.", name_);
    inputs_.push_back(inputs[i] ? inputs[i].redistribute_shared(sharding_.inputs[i].layout) : DTensor{});
    if (inputs[i] && input(i).buffer() != inputs[i].to_local().buffer()) moved_.push_back(input(i));
  }
}

DType OpCall::common_type(std::initializer_list<size_t> indices) const {
  const size_t first = *indices.begin();
  const DType dtype = inputs_[first].dtype();
  if (dtype == DType::i32)
    fail("{}: it takes f32 or bf16 tensors, not i32; cast {}.", name_, describe_input(first, inputs_[first]));
  for (const size_t i : indices) {
    if (inputs_[i] && inputs_[i].dtype() != dtype) {
      fail("{}: its inputs are {} and {}; cast either {} or {}.", name_, name_of(dtype), name_of(inputs_[i].dtype()),
           describe_input(first, inputs_[first]), describe_input(i, inputs_[i]));
    }
  }
  return dtype;
}

Shape OpCall::output_shape(size_t index) const {
  const Sharding::Port& port = sharding_.outputs.at(index);
  return port.layout.local_shape(mesh_, port.shape);
}

Tensor OpCall::output(size_t index, std::optional<DType> dtype) {
  set_output(index, Tensor::empty(mesh_.device(), output_shape(index), dtype.value_or(inputs_[0].dtype())));
  return outputs_[index];
}

void OpCall::set_output(size_t index, Tensor local, Gradient::DestinationHint hint) {
  // A gathered input is soon evicted, so an output that is a view of one gets memory of its own.
  const bool is_view_of_moved = std::ranges::count(moved_, local.buffer(), &Tensor::buffer) > 0;
  outputs_.at(index) = is_view_of_moved ? clone(mesh_, local) : std::move(local);
  hints_[index] = std::move(hint);
}

std::vector<DTensor> OpCall::finish(std::function<void(OpBackward&)> backward) {
  for (size_t i = 0; i < outputs_.size(); ++i) {
    check(static_cast<bool>(outputs_[i]), "{}: output {} was never made; call output() or set_output().", name_, i);
  }
  std::vector<Edge> edges;
  edges.reserve(inputs_.size());
  for (const DTensor& input : inputs_) edges.push_back(input ? input.edge() : Edge{});
  Recorder& recorder = mesh_.device().recorder();
  OpObserver* const observer = recorder.op_observer();
  if (observer) observer->observe(*this, edges);
  recorder.evict_older_gathers();
  std::shared_ptr<Node> node;
  if (backward && std::ranges::any_of(edges, &Edge::operator bool)) {
    node = std::make_shared<Node>(recorder, name_, std::move(edges));
    node->backward = [mesh = mesh_, sharding = sharding_, backward = std::move(backward)](Node& self) {
      OpBackward context(mesh, sharding, self);
      backward(context);
    };
  }

  std::vector<DTensor> results;
  for (size_t i = 0; i < outputs_.size(); ++i) {
    const Sharding::Port& port = sharding_.outputs[i];
    if (node) node->outputs.emplace_back(mesh_, port.shape, outputs_[i].dtype(), hints_[i]);
    results.emplace_back(outputs_[i], mesh_, port.shape, port.layout, Edge{node, i});
    // A view of an input can change with it.
    const auto is_source = [&](const DTensor& input) {
      return input && input.to_local().buffer() == outputs_[i].buffer();
    };
    if (std::ranges::none_of(inputs_, is_source)) results.back().mark_constant();
  }
  if (observer) observer->observe_results(*this, results);
  return results;
}

}  // namespace weft
