#include "weft/dtensor/ops/experts.h"

#include <algorithm>

#include "weft/dtensor/op.h"
#include "weft/dtensor/ops/elementwise.h"
#include "weft/dtensor/ops/local_experts.h"
#include "weft/dtensor/relocate.h"
#include "weft/runtime/error.h"

namespace weft {

using namespace detail;

namespace {

bool splits_evenly(const MeshShape& mesh, int64_t extent, const std::vector<Split>& splits) {
  for (const Split& split : splits) {
    const int parts = mesh[split.axis].size;
    if (split.piece({0, extent}, 0, parts).size() * parts != extent) return false;
    extent /= parts;
  }
  return true;
}

/// Moves matrices that have a row for each token between the ranks that own the tokens and those with the experts.
class TokenExchange {
 public:
  /// `own` is how the tokens arrive. `results` is the experts' output, by the op's rule.
  TokenExchange(DeviceMesh mesh, Layout own, const Sharding::Port& results)
      : mesh_(std::move(mesh)), tokens_(results.shape[0]), own_(std::move(own)), summed_(results.layout) {
    // To go from {ep, cp} to {cp}, a route gathers cp as well. But the experts don't mind the order of the tokens. If
    // all ranks have equally many, we may as well take them to be split as {cp, ep}, and gather only ep.
    if (!splits_evenly(mesh_.shape(), tokens_, own_.dims[0])) return;
    for (Split& split : own_.dims[0]) split.grain = 0;
    const auto gathered = std::ranges::stable_partition(
        own_.dims[0], [&](const Split& split) { return (summed_.partial & axis_bit(split.axis)) == 0; });
    summed_.dims[0].assign(own_.dims[0].begin(), gathered.begin());
  }

  std::vector<Tensor> gather(const std::vector<Tensor>& matrices) const { return move(matrices, own_, {summed_.dims}); }
  std::vector<Tensor> reduce(const std::vector<Tensor>& matrices) const { return move(matrices, summed_, own_); }

 private:
  std::vector<Tensor> move(const std::vector<Tensor>& matrices, const Layout& from, const Layout& to) const {
    std::vector<Move> moves;
    moves.reserve(matrices.size());
    for (const Tensor& matrix : matrices) moves.push_back({matrix, {tokens_, matrix.cols()}, from, to});
    return relocate(mesh_, moves);
  }

  DeviceMesh mesh_;
  int64_t tokens_;
  Layout own_, summed_;
};

enum ExpertInput : uint8_t { kTokens, kChoices, kChoiceWeights, kGate, kUp, kDown };

}  // namespace

DTensor swiglu_experts(const OpArgument& x, const DTensor& choices, const DTensor& weights,
                       const ExpertWeights& experts) {
  constexpr const char* kName = "swiglu_experts";
  const std::vector<DTensor> inputs{
      x, choices, weights ? cast(weights, DType::f32) : weights, experts.gate, experts.up, experts.down};
  const Sharding rule = propagate(
      kName, {.factors = "t h, t k, t k, e i h, e i h, e h i -> t h", .whole = "hk", .weights = {kGate, kUp, kDown}},
      inputs);
  check(choices.dtype() == DType::i32, "{}: the choices must be i32, not {}.", kName, name_of(choices.dtype()));
  check(choices.shape()[1] > 0 && experts.gate.shape()[0] > 0,
        "{}: it needs at least one expert, and one choice for each token.", kName);

  // The op takes and returns the tokens where they are, and moves them itself. So it needn't keep the gathered ones.
  Sharding sharding =
      propagate(kName, {.factors = "t h, t k, t k -> t h", .whole = "hk"}, std::span(inputs).first(kGate));
  sharding.inputs.insert(sharding.inputs.end(), rule.inputs.begin() + kGate, rule.inputs.end());
  OpCall op(kName, std::move(sharding), inputs);
  op.common_type({kTokens, kGate, kUp, kDown});
  const TokenExchange exchange(op.mesh(), op.sharding().outputs[0].layout, rule.outputs[0]);

  const Tensor own_tokens = op.input(kTokens);
  const std::vector<Tensor> gathered = exchange.gather({own_tokens, op.input(kChoices), op.input(kChoiceWeights)});
  LocalExperts local(op.mesh(), {op.input(kGate), op.input(kUp), op.input(kDown)},
                     {.first = op.input_range(kGate, 0).begin, .size = experts.gate.shape()[0]},
                     !rule.inputs[kGate].layout.dims[0].empty(), gathered[kChoices], gathered[kChoiceWeights],
                     experts.gemm_dtype);
  op.set_output(0, exchange.reduce({local.emit_forward(gathered[kTokens])})[0]);

  return op.finish([exchange, local, own_tokens](OpBackward& back) {
    const Tensor& own_grad = back.grad();
    const Tensor tokens = [&] {
      const ContextGuard overlap(back.mesh().device().recorder(), Overlap::prefetch);
      return exchange.gather({own_tokens})[0];
    }();
    const Tensor grad = exchange.gather({own_grad})[0];
    const std::vector<Tensor> partial =
        local.emit_backward(tokens, grad, {back.into(kGate), back.into(kUp), back.into(kDown)});
    const std::vector<Tensor> grads = exchange.reduce(partial);
    back.pass(kTokens, grads[0]);
    back.pass(kChoiceWeights, grads[1]);
  })[0];
}

}  // namespace weft
