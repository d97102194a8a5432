#include "weft/train/tally.h"

#include <cmath>

#include "weft/dtensor/emit.h"
#include "weft/dtensor/relocate.h"
#include "weft/runtime/error.h"

namespace weft::detail {
namespace {

Tensor element(const Tensor& vector, size_t index) {
  const auto first = static_cast<int64_t>(index);
  return vector.slice({first, first + 1}).reshape({});
}

}  // namespace

Tally::Tally(const DeviceMesh& mesh, AxisSet stage_axes)
    : mesh_(mesh),
      stage_axes_(stage_axes),
      partial_totals_(Tensor::zeros(mesh.device(), {2 * (1 + kMostTerms)}, DType::f32)),
      partial_count_(Tensor::zeros(mesh.device(), {}, DType::i32)),
      count_(Tensor::zeros(mesh.device(), {}, DType::i32)) {}

size_t Tally::slot_of(const LossTerm& term, size_t calls) {
  const bool is_loss = term.weight.has_value();
  const auto first = indices_.find({term.name, 0});
  check(first == indices_.end() || slots_[first->second].is_loss == is_loss,
        "\"{}\" names both a loss and a metric; rename one.", term.name);
  const auto [found, is_new] = indices_.try_emplace({term.name, is_loss ? calls : 0}, slots_.size());
  if (is_new) slots_.push_back({term.name, is_loss});
  check(std::ssize(slots_) <= 1 + kMostTerms, "a step takes at most {} auxiliary losses and metrics.", kMostTerms);
  return found->second;
}

DTensor Tally::scale(size_t slot) {
  if (!scales_) scales_ = Tensor::zeros(mesh_.device(), {1 + kMostTerms}, DType::f32);
  return {element(scales_, slot), mesh_, {}, {}};
}

void Tally::emit_zero() const {
  for (const Tensor& totals : {partial_totals_, partial_count_}) {
    emit_map(mesh_, "zero", formulas::Fill{}, {write_to(totals)});
  }
}

// Kept partial on every axis, the totals need no communication until the step ends.
void Tally::emit_add(size_t slot, const Loss& value, bool on_all_stages) const {
  const Layout partial{.partial = axes_of(mesh_)};
  const auto move = [&](const DTensor& scalar, const Operand& destination) {
    const Layout from{.partial = scalar.layout().partial | (on_all_stages ? 0 : stage_axes_)};
    return relocate(mesh_, Move{scalar.to_local(), {}, from, partial, destination});
  };
  if (value.sum) move(value.sum, add_to(element(partial_totals_, 2 * slot)));
  if (value.count.dtype() != DType::i32) {
    move(value.count, add_to(element(partial_totals_, 2 * slot + 1)));
    return;
  }
  emit_kernel(mesh_, "count", &Kernels::count, {.in = move(value.count, {}), .out = add_to(partial_count_)}, {});
}

void Tally::emit_reduce() {
  const Layout replicated = Layout::replicated(1);
  const Tensor own = partial_totals_.slice({0, 2 * std::ssize(slots_)});
  if (!totals_) totals_ = Tensor::zeros(mesh_.device(), own.shape(), DType::f32);
  relocate(mesh_, Move{own, own.shape(), {replicated.dims, axes_of(mesh_)}, replicated, write_to(totals_)});
  relocate(mesh_, Move{partial_count_, {}, {.partial = axes_of(mesh_)}, {}, write_to(count_)});
}

DTensor Tally::emit_count() const {
  const Tensor count = Tensor::empty(mesh_.device(), {}, DType::f32);
  emit_map(mesh_, "add", formulas::Add{}, {element(totals_, 1), count_, write_to(count)});
  return {count, mesh_, {}, {}};
}

void Tally::emit_scales() const {
  const Shape shape{std::ssize(slots_), 1};
  const DTensor counts(totals_.reshape({shape[0], 2}).columns({1, 2}), mesh_, shape, Layout::replicated(2));
  emit_copy(mesh_, divide_or_zero(emit_count(), counts).to_local(),
            write_to(scales_.slice({0, shape[0]}).reshape(shape)));
}

bool Tally::holds(const Allocation& allocation) const {
  return &allocation == partial_totals_.buffer()->allocation.get() ||
         &allocation == partial_count_.buffer()->allocation.get();
}

StepResult Tally::read() {
  on_host_.resize(2 * slots_.size());
  mesh_.device().download(on_host_.data(), totals_.data(), on_host_.size() * sizeof(float));
  int32_t exact_count = 0;
  mesh_.device().download(&exact_count, count_.data(), sizeof exact_count);
  const auto mean = [](double sum, double count) { return count > 0 ? sum / count : 0; };
  const double count = exact_count + static_cast<double>(on_host_[1]);
  StepResult result{.loss = mean(on_host_[0], count), .count = std::llround(count)};
  if (slots_.size() == 1) return result;

  std::swap(results_[0], results_[1]);
  for (size_t i = 0; i < results_.size(); ++i) {
    if (results_[i] && (i > 0 || results_[i].use_count() == 1)) continue;
    results_[i] = std::make_shared<Metrics::Values>();
    for (size_t slot = 1; slot < slots_.size(); ++slot) results_[i]->emplace(slots_[slot].name, 0);
  }
  Metrics::Values& values = *results_[0];
  for (auto& [name, value] : values) value = 0;
  for (size_t slot = 1; slot < slots_.size(); ++slot) {
    values.at(slots_[slot].name) += mean(on_host_[2 * slot], on_host_[2 * slot + 1]);
  }
  result.metrics = Metrics(results_[0]);
  return result;
}

}  // namespace weft::detail
