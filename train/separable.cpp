#include "weft/train/separable.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "weft/dtensor/op.h"
#include "weft/runtime/error.h"
#include "weft/runtime/scope_exit.h"
#include "weft/train/micro_batches.h"
#include "weft/train/step_recorder.h"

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

/// Everything that one call of the loss function took from the host, in order.
struct HostValues {
  int64_t samples = 0;
  std::vector<float> scalars;
  std::vector<float> settings;  ///< The probabilities of dropout, and the weights of auxiliary losses.
  std::vector<std::string> ops;
  std::vector<std::vector<double>> constants;  ///< For each op.
  std::vector<Shape> shapes;                   ///< Of each op's first result.
  std::vector<Tensor> tensors;                 ///< Inputs of ops that have memory, and that no op made.
};

bool have_same_values(const Tensor& a, const Tensor& b) {
  return a.shape() == b.shape() && (a.buffer() == b.buffer() || a.values() == b.values());
}

/// Makes one call of the loss function, and follows the samples through its ops. A value from the host counts as
/// independent of the samples only if it is the same as in the `other` call, which had another number of them.
class SampleTracker final : public OpObserver {
 public:
  SampleTracker(const std::function<Loss(const Batch&)>& loss_of, const Batch& batch, HostValues other)
      : other_(std::move(other)), samples_(batch.samples()) {
    batch.for_each([&](std::string_view, const DTensor& input) { known_[input.value_id()] = {Kind::along, 0}; });
    Recorder& recorder = batch.mesh().device().recorder();
    const ScopeExit leave([&, outer = recorder.op_observer()] {
      recorder.set_muted(false);
      recorder.set_op_observer(outer);
    });
    recorder.set_muted(true);
    recorder.set_op_observer(this);
    const LossTerms terms(batch.mesh(), samples_);
    recorder.record([&] {
      ratios_.push_back(call_loss(loss_of, batch, [&](const Parameter&, const DTensor&) { assigns_ = true; }));
    });
    for (const LossTerm& term : terms.all()) {
      ratios_.push_back(term.value);
      own_.settings.push_back(term.weight.value_or(0));
    }
  }

  const HostValues& host_values() const { return own_; }

  bool loss_is_summed() const {
    const auto is_summed = [&](const Loss& ratio) {
      return of(ratio.sum).kind == Kind::summed && of(ratio.count).kind == Kind::summed;
    };
    return masks_follow_samples_ && std::ranges::all_of(ratios_, is_summed) && !assigns_ && own_.ops == other_.ops &&
           own_.settings == other_.settings && std::ranges::equal(own_.tensors, other_.tensors, have_same_values);
  }

 private:
  using Kind = Dependence::Kind;

  Dependence of(const DTensor& tensor) const {
    const auto found = tensor ? known_.find(tensor.value_id()) : known_.end();
    return found == known_.end() ? Dependence{} : found->second;
  }

  void observe_parameter(const Parameter& /*parameter*/, const DTensor& value) override {
    known_[value.value_id()] = {};
  }

  /// A number in proportion to the samples is a sum over them, as the count of mse_loss is.
  void observe_scalar(const DTensor& tensor, float value) override {
    constexpr double kRounding = 1e-6;
    const size_t index = own_.scalars.size();
    own_.scalars.push_back(value);
    const double other = index < other_.scalars.size() ? other_.scalars[index] : NAN;
    const double in_proportion = other * static_cast<double>(samples_) / static_cast<double>(other_.samples);
    known_[tensor.value_id()] = {std::abs(value - in_proportion) <= kRounding * std::abs(value) ? Kind::summed
                                 : value == other                                               ? Kind::none
                                                                                                : Kind::mixed};
  }

  void observe_dropout(const DTensor& input, float probability) override {
    own_.settings.push_back(probability);
    masks_follow_samples_ &= of(input).kind == Kind::along && of(input).dim == 0;
  }

  void observe_results(const OpCall& op, const std::vector<DTensor>& results) override {
    for (const DTensor& input : op.inputs()) {
      if (!input || known_.contains(input.value_id())) continue;
      // One with no memory was made in this call from local tensors, and so from anything.
      const bool from_host = input.to_local().buffer()->allocation != nullptr;
      known_[input.value_id()] = {from_host ? Kind::none : Kind::mixed};
      if (from_host) own_.tensors.push_back(input.to_local());
    }
    // A mean over the samples shows here, as a scale of 1 / n.
    const size_t index = own_.constants.size();
    const bool same_constants = index < other_.constants.size() && other_.constants[index] == op.constants();
    own_.ops.push_back(op.name());
    own_.constants.push_back(op.constants());
    own_.shapes.push_back(results[0].shape());
    for (size_t i = 0; i < results.size(); ++i) {
      Dependence result = same_constants ? follow(op, op.sharding().outputs[i]) : Dependence{Kind::mixed};
      if (same_constants && op.sharding().repeats)
        result = repeated(result, op.sharding().outputs[i], other_.shapes[index]);
      known_[results[i].value_id()] = result;
    }
  }

  /// The same values once for each sample, as from `full` or `broadcast_to`, run along the samples.
  Dependence repeated(Dependence source, const Sharding::Port& output, const Shape& other_shape) const {
    if (output.shape.size() != other_shape.size()) return {Kind::mixed};
    for (size_t dim = 0; dim < other_shape.size(); ++dim) {
      if (output.shape[dim] == other_shape[dim] || (source.kind == Kind::along && source.dim == dim)) continue;
      const bool in_proportion = output.shape[dim] * other_.samples == other_shape[dim] * samples_;
      const bool is_new = output.factors[dim].blocks == 1;
      source =
          source.kind == Kind::none && is_new && in_proportion ? Dependence{Kind::along, dim} : Dependence{Kind::mixed};
    }
    return source;
  }

  Dependence follow(const OpCall& op, const Sharding::Port& output) const {
    const std::vector<DTensor>& inputs = op.inputs();
    const auto count = [&](Kind kind) {
      return std::ranges::count_if(inputs, [&](const DTensor& input) { return input && of(input).kind == kind; });
    };
    if (count(Kind::mixed) > 0) return {Kind::mixed};
    if (count(Kind::summed) > 0) {
      const bool stays_a_sum =
          op.sharding().is_product ? count(Kind::summed) == 1 : op.sharding().linear && count(Kind::none) == 0;
      return {stays_a_sum && count(Kind::along) == 0 ? Kind::summed : Kind::mixed};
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

  HostValues other_;
  int64_t samples_;
  HostValues own_{samples_};
  std::unordered_map<uint64_t, Dependence> known_;  ///< By DTensor::value_id.
  bool masks_follow_samples_ = true;
  bool assigns_ = false;
  std::vector<Loss> ratios_;  ///< The loss, the auxiliary losses and the metrics.
};

}  // namespace

bool is_sum_over_samples(const std::function<Loss(const Batch&)>& loss, const Batch& batch, int64_t samples) try {
  const SampleTracker part(loss, placeholders_like(batch, samples), {.samples = 1});
  return SampleTracker(loss, placeholders_like(batch, batch.samples()), part.host_values()).loss_is_summed();
} catch (const Error&) {
  // It may need its samples in pairs, say. Any other mistake comes up again when the step is recorded.
  return false;
}

}  // namespace weft::detail
