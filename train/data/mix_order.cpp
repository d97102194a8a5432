#include "weft/train/data/mix_order.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "weft/runtime/error.h"

namespace weft::detail {

MixOrder::MixOrder(const std::vector<double>& weights) : taken_(weights.size()) {
  constexpr int64_t kLongestPeriod = 10'000'000;
  constexpr double kLeastShare = 1e-6, kRounding = 1e-8;
  check(!weights.empty(), "a mix needs at least one data set.");
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  for (const double weight : weights) {
    check(weight > 0 && weight / total >= kLeastShare,
          "a mix has the weight {} in a total of {}, but each must be at least a millionth of the total.", weight,
          total);
  }
  const auto samples_of = [&](double weight) { return weight / total * static_cast<double>(period_); };
  const auto is_whole = [&](double weight) { return std::abs(std::remainder(samples_of(weight), 1.0)) < kRounding; };
  while (period_ < kLongestPeriod && !std::ranges::all_of(weights, is_whole)) ++period_;

  // Rounding the running totals makes the quotas add up to the period.
  double weight_so_far = 0;
  int64_t dealt = 0;
  for (const double weight : weights) {
    weight_so_far += weight;
    quotas_.push_back(std::llround(samples_of(weight_so_far)) - dealt);
    dealt += quotas_.back();
  }
}

// This is Balinski and Young's quota method. Among the sets that are behind their share, it takes the one that would
// be the first to fall a whole sample behind.
size_t MixOrder::next() {
  const int64_t periods = position_ / period_, slot = position_ % period_ + 1;
  const auto count = [&](size_t set) { return taken_[set] - periods * quotas_[set]; };
  const size_t none = quotas_.size();
  size_t chosen = none;
  for (size_t set = 0; set < quotas_.size(); ++set) {
    if (count(set) * period_ >= slot * quotas_[set]) continue;
    if (chosen == none || (count(set) + 1) * quotas_[chosen] < (count(chosen) + 1) * quotas_[set]) chosen = set;
  }
  ++position_;
  ++taken_[chosen];
  return chosen;
}

void MixOrder::seek(int64_t position) {
  check(position >= 0, "a position in the data can't be negative, but is {}.", position);
  const int64_t periods = position / period_;
  position_ = periods * period_;
  for (size_t set = 0; set < quotas_.size(); ++set) taken_[set] = periods * quotas_[set];
  while (position_ < position) next();
}

}  // namespace weft::detail
