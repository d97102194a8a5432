#include "weft/dtensor/autograd.h"

#include <algorithm>

#include "weft/dtensor/backward_pass.h"
#include "weft/dtensor/emit.h"
#include "weft/dtensor/relocate.h"
#include "weft/runtime/error.h"

namespace weft::detail {
namespace {

/// Whether an addition may go into the term's own memory. This saves a copy, and changes neither values nor layouts.
bool may_change(const Gradient::Term& term) { return !term.borrowed || term.local.buffer().use_count() == 1; }

/// Adds `addend` to `term`, in place if nothing else can see that.
void add_to_term(const DeviceMesh& mesh, Gradient::Term& term, const Tensor& addend) {
  if (may_change(term)) return emit_copy(mesh, addend, add_to(term.local));
  const Tensor sum = Tensor::empty(mesh.device(), addend.shape(), term.local.dtype());
  emit_map(mesh, "add", formulas::Add{}, {term.local, addend, write_to(sum)});
  term = {term.layout, sum};
}

}  // namespace

Operand Gradient::destination(const Layout& layout, bool may_accumulate) {
  if (may_accumulate) {
    for (const Term& term : terms_) {
      if (term.layout == layout && may_change(term)) return add_to(term.local);
    }
  }
  Operand operand = hint_ && terms_.empty() ? hint_(layout) : Operand{};
  if (!operand.tensor || (operand.access == Access::accumulate && !may_accumulate)) {
    operand = write_to(Tensor::empty(mesh_.device(), layout.local_shape(mesh_, shape_), dtype_));
  }
  terms_.push_back({layout, operand.tensor});
  return operand;
}

void Gradient::add(const Layout& layout, const Tensor& local) {
  if (local.dtype() != dtype_) return emit_copy(mesh_, local, destination(layout));
  terms_.push_back({layout, local, true});
}

std::vector<Gradient::Term> Gradient::take_terms() {
  std::vector<Term> merged;
  for (Term& term : std::exchange(terms_, {})) {
    const auto same = std::ranges::find(merged, term.layout, &Term::layout);
    if (same == merged.end()) {
      merged.push_back(std::move(term));
      continue;
    }
    if (!may_change(*same)) std::swap(*same, term);
    add_to_term(mesh_, *same, term.local);
  }
  return merged;
}

Tensor Gradient::take(const Layout& layout) {
  if (empty()) emit_map(mesh_, "zero", formulas::Fill{}, {destination(layout)});
  for (const Term& term : take_terms()) add(layout, relocate(mesh_, Move{term.local, shape_, term.layout, layout}));
  return take_terms().front().local;
}

Node::Node(Recorder& recorder, std::string name, std::vector<Edge> inputs)
    : name(std::move(name)), serial(recorder.next_serial()), context(recorder.context()), inputs(std::move(inputs)) {}

Node::~Node() {
  // Left to themselves, the destructors of a long tape would recurse once for each node.
  while (!inputs.empty()) {
    const std::shared_ptr<Node> input = std::move(inputs.back().node);
    inputs.pop_back();
    if (input.use_count() != 1) continue;
    std::ranges::move(input->inputs, std::back_inserter(inputs));
    input->inputs.clear();
  }
}

void BackwardPass::add(const Edge& edge) { pending_.emplace(edge.node->serial, edge.node); }

void BackwardPass::run_next() {
  const std::shared_ptr<Node> node = std::move(pending_.extract(pending_.begin()).mapped());
  if (!node->backward) return;
  const auto& [name, read_at, assigned_at] = recorder_.overwritten();
  check(node->inputs.empty() || node->serial < read_at || node->serial > assigned_at,
        "backward: \"{}\" has changed since the forward pass read it; assign to it after the backward pass.", name);
  for (const Edge& input : node->inputs) {
    if (!input) continue;
    check(!input.node->spent, "backward: the tape behind this {} has been run already; compute its input again.",
          node->name);
    add(input);
  }
  if (!std::ranges::all_of(node->outputs, &Gradient::empty)) {
    const ContextGuard context(recorder_, node->context.scope, node->context.source);
    node->backward(*node);
  }
  if (node->inputs.empty()) return;
  node->inputs.clear();
  node->backward = nullptr;
  for (Gradient& gradient : node->outputs) gradient = Gradient({}, {}, gradient.dtype());
  node->spent = true;
}

void run_backward(Recorder& recorder, const std::vector<Edge>& roots) {
  BackwardPass pass(recorder);
  for (const Edge& root : roots) pass.add(root);
  while (pass.next()) pass.run_next();
  recorder.begin_forward_pass();
}

}  // namespace weft::detail
