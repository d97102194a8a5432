#include "weft/rpc/pass.h"

#include "weft/dtensor/emit.h"
#include "weft/rpc/agent.h"

namespace weft::rpc::detail {
namespace {

using weft::detail::Edge;
using weft::detail::Node;
using weft::detail::ParameterState;

// Two kinds of node end a worker's tape. A Pass knows them by these types, and takes their gradients before they run.
// So only an ordinary backward pass ever calls them.

struct ReceivedNode {
  void operator()(Node& /*node*/) const {
    fail("backward: a tensor on this tape came from worker \"{}\"; use rpc::backward, or detach the tensor.",
         source.owner());
  }

  RRef<SentTensor> source;
  size_t ndim;
};

struct ParameterNode {
  void operator()(Node& node) const {
    emit_copy(parameter->mesh, node.outputs[0].take(parameter->layout), parameter->grad.claim());
  }

  std::shared_ptr<ParameterState> parameter;
};

DTensor start_of_tape(const DeviceMesh& mesh, const Tensor& local, DType gradient_type,
                      std::function<void(Node&)> backward) {
  Edge edge;
  if (backward) {
    edge.node = std::make_shared<Node>(mesh.device().recorder(), "remote", std::vector<Edge>{});
    edge.node->outputs.emplace_back(mesh, local.shape(), gradient_type);
    edge.node->backward = std::move(backward);
  }
  return {local, mesh, local.shape(), Layout::replicated(local.shape().size()), edge};
}

std::shared_ptr<Pass> find_pass(Worker& worker, uint64_t id) {
  const auto found = worker.agent().passes().find(id);
  return found == worker.agent().passes().end() ? nullptr : found->second.lock();
}

Future<Gradients> serve_explore(Worker& worker, uint64_t id, const RRef<SentTensor>& reference) {
  const SentTensor& sent = reference.local_value();
  Gradients found;
  if (!find_pass(worker, id)) found.parts.push_back(start_pass(worker, id));
  const std::shared_ptr<Pass> pass = find_pass(worker, id);
  pass->expect(sent);
  return pass->explore({sent.edge}, std::move(found));
}

Future<void> serve_deliver(Worker& worker, uint64_t id, const RRef<SentTensor>& reference, const Tensor& gradient) {
  const std::shared_ptr<Pass> pass = find_pass(worker, id);
  check(pass != nullptr, "the backward pass has been given up.");
  pass->deliver(reference.local_value(), gradient);
  return pass->advance();
}

std::shared_ptr<Pass> serve_add(Worker& worker, const RRef<Pass>& first, const RRef<Pass>& second) {
  auto sum = std::make_shared<Pass>(worker, worker.agent().next_id());
  sum->add(first.local_value());
  sum->add(second.local_value());
  return sum;
}

const auto& add_function() {
  static const Function function("rpc::Gradients::operator+=", serve_add);
  return function;
}

const auto& explore_function() {
  static const Function function("rpc::backward (exploring)", serve_explore);
  return function;
}

const auto& deliver_function() {
  static const Function function("rpc::backward", serve_deliver);
  return function;
}

}  // namespace

std::vector<AnyFunction> backward_functions() { return {explore_function(), deliver_function(), add_function()}; }

RRef<SentTensor> remember_sent(Worker& worker, const DTensor& tensor) {
  if (!tensor.requires_grad()) return {};
  const uint64_t serial = tensor.mesh().device().recorder().next_serial();
  return worker.make_rref<SentTensor>(SentTensor{tensor.edge(), tensor.shape(), serial});
}

DTensor attach_received(Worker& worker, const Tensor& local, RRef<SentTensor> source) {
  if (!source) return start_of_tape(worker.own_mesh(), local, local.dtype(), nullptr);
  return start_of_tape(worker.own_mesh(), local, local.dtype(), ReceivedNode{std::move(source), local.shape().size()});
}

DTensor attach_parameter(const std::shared_ptr<ParameterState>& parameter, const Tensor& values) {
  if (parameter->frozen) return start_of_tape(parameter->mesh, values, DType::f32, nullptr);
  return start_of_tape(parameter->mesh, values, DType::f32, ParameterNode{parameter});
}

RRef<Pass> start_pass(Worker& worker, uint64_t id) {
  auto pass = worker.make_rref<Pass>(worker, id);
  worker.agent().passes()[id] = pass.local_value().weak_from_this();
  return pass;
}

RRef<Pass> add_passes(const RRef<Pass>& first, const RRef<Pass>& second) {
  return first.remote(add_function(), second);
}

Pass::Pass(Worker& worker, uint64_t id)
    : agent_(worker.agent().weak_from_this()), mesh_(worker.own_mesh()), id_(id), tape_(mesh_.device().recorder()) {}

Pass::~Pass() {
  if (const auto agent = agent_.lock()) agent->passes().erase(id_);
}

void Pass::expect(const SentTensor& sent) { expected_.emplace(sent.serial, Expected{sent.edge}); }

Future<Gradients> Pass::explore(std::vector<Edge> edges, Gradients found) {
  Worker& worker = Agent::of(agent_).worker();
  std::vector<Future<Gradients>> replies;
  while (!edges.empty()) {
    const std::shared_ptr<Node> node = std::move(edges.back().node);
    edges.pop_back();
    if (!node || !explored_.insert(node->serial).second) continue;
    check(!node->spent, "backward: the tape behind a {} has been run already; compute it again.", node->name);
    edges.insert(edges.end(), node->inputs.begin(), node->inputs.end());
    if (const auto* received = node->backward.target<ReceivedNode>()) {
      replies.push_back(worker.rpc_async(received->source.owner(), explore_function(), id_, received->source));
    }
  }
  return collect_all(replies).then([replies, found = std::move(found)] {
    Gradients all = found;
    for (const Future<Gradients>& reply : replies) std::ranges::copy(reply.wait().parts, std::back_inserter(all.parts));
    return all;
  });
}

void Pass::deliver(const SentTensor& sent, const Tensor& gradient) {
  const auto found = expected_.find(sent.serial);
  check(found != expected_.end() && (!gradient || gradient.shape() == sent.shape),
        "backward: a gradient came that this worker did not expect.");
  found->second.gradient = gradient;
}

Future<void> Pass::advance() {
  Worker& worker = Agent::of(agent_).worker();
  std::vector<Future<void>> replies;
  while (tape_.next() || !expected_.empty()) {
    Node* const node = tape_.next();
    if (!expected_.empty() && (!node || expected_.begin()->first > node->serial)) {
      const auto& [edge, gradient] = expected_.begin()->second;
      if (!gradient) return collect_all(replies);
      if (*gradient) edge.gradient().add(Layout::replicated(gradient->shape().size()), *gradient);
      tape_.add(edge);
      expected_.erase(expected_.begin());
      continue;
    }
    check(!node->spent, "backward: another pass has just run the tape behind a {}; compute it for each pass.",
          node->name);
    if (const auto* received = node->backward.target<ReceivedNode>()) {
      weft::detail::Gradient& sum = node->outputs[0];
      const Tensor gradient = sum.empty() ? Tensor() : sum.take(Layout::replicated(received->ndim));
      replies.push_back(
          worker.rpc_async(received->source.owner(), deliver_function(), id_, received->source, gradient));
    }
    if (const auto* used = node->backward.target<ParameterNode>(); used && !node->outputs[0].empty()) {
      collect(used->parameter, node->outputs[0].take(used->parameter->layout));
    }
    tape_.run_next();
  }
  explored_ = {};
  mesh_.device().recorder().begin_forward_pass();
  return collect_all(replies);
}

void Pass::collect(const std::shared_ptr<ParameterState>& parameter, const Tensor& gradient) {
  Tensor& sum = collected_.try_emplace(parameter.get(), Collected{parameter}).first->second.gradient;
  if (sum) return emit_copy(mesh_, gradient, add_to(sum));
  // Later uses of the parameter are added in place, so the first must not be another node's gradient too.
  sum = gradient.buffer().use_count() == 1 ? gradient : clone(mesh_, gradient);
}

void Pass::add(const Pass& other) {
  for (const auto& [address, collected] : other.collected_) {
    const Tensor shared = collected.gradient;  // A second holder keeps `collect` from taking it over.
    collect(collected.parameter, shared);
  }
}

Tensor Pass::gradient_of(const Parameter& parameter) const {
  const auto found = collected_.find(&parameter.state());
  return found == collected_.end() ? Tensor() : found->second.gradient;
}

}  // namespace weft::rpc::detail
