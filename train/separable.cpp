#include "weft/train/separable.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "weft/dtensor/op.h"
#include "weft/runtime/scope_exit.h"
#include "weft/train/micro_batches.h"

namespace weft::detail {
namespace {

/// How a tensor depends on the samples. The cases match the placements that it would have on a data-parallel axis.
struct Dependence {
  enum class Kind {
    none,    ///< Like Replicate.
    along,   ///< Like Shard: each sample has its own run of dimension `dim`.
    summed,  ///< Like Partial: it is a sum of one term for each sample.
    mixed,   ///< Anything else, which would have needed a collective.
  };

  Kind kind = Kind::none;
  size_t dim = 0;
};

/// One call of the loss function, with what its ops do to the samples.
class SampleTracker final : public OpObserver {
 public:
  SampleTracker(const std::function<Loss(const Batch&)>& loss_of, const Batch& batch)
      : samples_(batch.tokens.shape()[0]) {
    for (const DTensor& input : {batch.tokens, batch.targets}) known_[input.value_id()] = {Kind::along, 0};
    Recorder& recorder = batch.tokens.mesh().device().recorder();
    const ScopeExit leave([&, outer = recorder.op_observer()] {
      recorder.set_muted(false);
      recorder.set_op_observer(outer);
    });
    recorder.set_muted(true);
    recorder.set_op_observer(this);
    Loss loss;
    recorder.record([&] { loss = loss_of(batch); });
    if (!loss.sum || !loss.count) return;

    // A count may also be a number that the host has worked out from the shapes, as in mse_loss.
    const auto count = std::ranges::find(constants_, loss.count.value_id(), &Constant::tensor);
    const bool count_is_given = count != constants_.end() && !used_.contains(count->tensor);
    if (count_is_given) {
      count_per_sample = count->value / static_cast<double>(samples_);
      constants_.erase(count);
    }
    is_summed = of(loss.sum).kind == Kind::summed && (count_is_given || of(loss.count).kind == Kind::summed);
  }

  /// Whether both calls used the same numbers. A mean over the samples shows here, as a scale of 1 / n.
  bool has_same_constants(const SampleTracker& other) const {
    return std::ranges::equal(constants_, other.constants_, {}, &Constant::value, &Constant::value);
  }

  bool is_summed = false;
  double count_per_sample = 0;

 private:
  using Kind = Dependence::Kind;

  struct Constant {
    uint64_t tensor;
    float value;
  };

  Dependence of(const DTensor& tensor) const {
    const auto found = tensor ? known_.find(tensor.value_id()) : known_.end();
    return found == known_.end() ? Dependence{} : found->second;
  }

  void observe_constant(const DTensor& tensor, float value) override {
    constants_.push_back({tensor.value_id(), value});
  }

  void observe_results(const OpCall& op, const std::vector<DTensor>& results) override {
    for (const DTensor& input : op.inputs()) {
      if (input) used_.insert(input.value_id());
    }
    for (size_t i = 0; i < results.size(); ++i) known_[results[i].value_id()] = follow(op, op.sharding().outputs[i]);
  }

  Dependence follow(const OpCall& op, const Sharding::Port& output) const {
    const std::vector<DTensor>& inputs = op.inputs();
    const auto any_is = [&](Kind kind) {
      return std::ranges::any_of(inputs, [&](const DTensor& input) { return input && of(input).kind == kind; });
    };
    if (any_is(Kind::mixed)) return {Kind::mixed};
    if (any_is(Kind::summed)) {
      return {op.sharding().linear && !any_is(Kind::none) && !any_is(Kind::along) ? Kind::summed : Kind::mixed};
    }
    const auto first = std::ranges::find(inputs, Kind::along, [&](const DTensor& input) { return of(input).kind; });
    if (first == inputs.end()) return {};

    // The op must be able to split the samples' factor, and exactly the inputs that run along it may have it.
    const Sharding::Factor factor = op.sharding().inputs[first - inputs.begin()].factors[of(*first).dim];
    const auto dim_with_factor = [&](const Sharding::Port& port) -> size_t {
      return std::ranges::find(port.factors, factor.id, &Sharding::Factor::id) - port.factors.begin();
    };
    if (factor.blocks % samples_ != 0) return {Kind::mixed};
    for (size_t i = 0; i < inputs.size(); ++i) {
      const Sharding::Port& port = op.sharding().inputs[i];
      const Dependence own = of(inputs[i]);
      if (dim_with_factor(port) != (own.kind == Kind::along ? own.dim : port.factors.size())) return {Kind::mixed};
    }
    const size_t dim = dim_with_factor(output);
    return dim < output.factors.size() ? Dependence{Kind::along, dim} : Dependence{Kind::summed};
  }

  int64_t samples_;
  std::unordered_map<uint64_t, Dependence> known_;  ///< By DTensor::value_id.
  std::unordered_set<uint64_t> used_;
  std::vector<Constant> constants_;
};

}  // namespace

bool is_sum_over_samples(const std::function<Loss(const Batch&)>& loss, const Batch& batch, int64_t samples) {
  const SampleTracker whole(loss, placeholders_like(batch, batch.tokens.shape()[0]));
  if (!whole.is_summed) return false;
  const SampleTracker part(loss, placeholders_like(batch, samples));
  constexpr double kRoundingOfFloats = 1e-6;
  return whole.has_same_constants(part) &&
         std::abs(whole.count_per_sample - part.count_per_sample) <= kRoundingOfFloats * whole.count_per_sample;
}

}  // namespace weft::detail
