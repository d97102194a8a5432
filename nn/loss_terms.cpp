#include "weft/nn/loss_terms.h"

#include <cmath>

#include "weft/dtensor/ops.h"
#include "weft/runtime/error.h"

namespace weft {

using namespace detail;

namespace {

/// Null outside a LossTerms, where an auxiliary loss leaves a note for `backward`.
LossTerms* collector_for(const std::string& name, const DTensor& value, std::optional<float> weight) {
  const char* const caller = weight ? "add_loss" : "add_metric";
  check(!name.empty() && value, "{}: it needs a name and a tensor, but \"{}\" lacks one.", caller, name);
  check(std::isfinite(weight.value_or(0)), "add_loss: the weight of \"{}\" is {}.", name, weight.value_or(0));
  Recorder& recorder = value.mesh().device().recorder();
  if (!recorder.loss_terms() && weight && value.requires_grad()) recorder.uncollected_loss() = name;
  return recorder.loss_terms();
}

void add_ratio(const std::string& name, const Loss& ratio, std::optional<float> weight) {
  LossTerms* const terms = collector_for(name, ratio.sum, weight);
  check_ratio(ratio, fmt::format("\"{}\"", name), weight.has_value());
  if (terms) terms->add({name, {cast(ratio.sum, DType::f32), cast(ratio.count, DType::f32)}, weight});
}

void add_mean(const std::string& name, const DTensor& values, std::optional<float> weight) {
  LossTerms* const terms = collector_for(name, values, weight);
  if (!terms) return;
  const bool is_scalar = values.ndim() == 0;
  const DTensor count =
      scalar(values.mesh(), static_cast<float>(is_scalar ? terms->samples() : product(values.shape())));
  const DTensor total = is_scalar ? cast(values, DType::f32) * count : cast(sum(values), DType::f32);
  terms->add({name, {total, count}, weight});
}

}  // namespace

void add_loss(const std::string& name, const Loss& term, float weight) { add_ratio(name, term, weight); }
void add_loss(const std::string& name, const DTensor& values, float weight) { add_mean(name, values, weight); }
void add_metric(const std::string& name, const Loss& ratio) { add_ratio(name, ratio, std::nullopt); }
void add_metric(const std::string& name, const DTensor& values) { add_mean(name, values, std::nullopt); }

LossTerms::LossTerms(const DeviceMesh& mesh, int64_t samples, std::function<void(const LossTerm&)> on_add)
    : recorder_(mesh.device().recorder()),
      outer_(recorder_.loss_terms()),
      samples_(samples),
      on_add_(std::move(on_add)) {
  recorder_.set_loss_terms(this);
  recorder_.uncollected_loss().clear();
}

void LossTerms::add(LossTerm term) {
  if (on_add_) on_add_(term);
  terms_.push_back(std::move(term));
}

DTensor LossTerms::objective(const Loss& loss) const {
  DTensor total = loss.mean();
  for (const auto& [name, value, weight] : terms_) {
    if (weight) total = total + value.sum * divide_or_zero(scalar(total.mesh(), *weight), value.count);
  }
  return total;
}

void detail::check_ratio(const Loss& ratio, const std::string& what, bool is_differentiated) {
  const auto shape = [](const DTensor& tensor) { return tensor ? to_string(tensor.shape()) : "null"; };
  check(ratio.sum && ratio.count && ratio.sum.ndim() == 0 && ratio.count.ndim() == 0,
        "{} must be a sum and a count that are both scalars, but they are {} and {}.", what, shape(ratio.sum),
        shape(ratio.count));
  check(!is_differentiated || !ratio.count.requires_grad(),
        "the count of {} depends on the weights, but a step doesn't differentiate counts. Detach it, or divide by it "
        "yourself and give a count of 1.",
        what);
}

DTensor detail::divide_or_zero(const DTensor& numerator, const DTensor& count) {
  return where(count > 0.0F, numerator / count, scalar(count.mesh(), 0));
}

}  // namespace weft
