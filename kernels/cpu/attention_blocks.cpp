#include "weft/kernels/cpu/attention_blocks.h"

#include "weft/kernels/cpu/simd.h"

namespace weft::detail::cpu {

using formulas::Interval;

void AttentionBlocks::set_sequence(int64_t sequence) {
  for (int64_t query = 0; query < options_.seq + kPanel; ++query) {
    const Interval keys = query < options_.seq ? limits_.keys_seen_by(options_, sequence, query) : Interval{0, 0};
    first_[query] = static_cast<int32_t>(keys.begin);
    end_[query] = static_cast<int32_t>(keys.end);
  }
  Interval in_use{0, 0};
  count_ = 0;
  for (int64_t query = 0; query < options_.seq; ++count_) {
    const Block& block = blocks_[count_] = block_from(query);
    in_use = in_use.hull({block.keys.begin, block.keys.end});
    query = block.queries.end;
  }
  in_use_ = {in_use.begin, in_use.end};
}

AttentionBlocks::Block AttentionBlocks::block_from(int64_t query) const {
  const int64_t length = query_block_for(options_, limits_ ? end_[query] - first_[query] : options_.keys());
  const int64_t last = std::min(options_.seq, query + length);
  Interval any{0, 0}, common{0, options_.keys()};
  int64_t end = query;
  for (; end < last; ++end) {
    const Interval keys{first_[end], end_[end]};
    // A product costs at least a panel of keys, so shorter documents, and padding, share a block.
    if (!keys.empty() && keys.overlap(any).empty() && any.end - any.begin >= kPanel) break;
    any = any.hull(keys);
    common = common.overlap(keys);
  }
  return {.queries = {query, end},
          .keys = {any.begin / kPanel * kPanel, std::min(round_up(any.end, kStrip), options_.keys())},
          .common = common.empty() ? Range{} : Range{common.begin, common.end}};
}

bool AttentionBlocks::sees_any(const Block& block, Range keys) const {
  for (int64_t query = block.queries.end - 1; query >= block.queries.begin; --query) {
    if (first_[query] < keys.end && keys.begin < end_[query]) return true;
  }
  return false;
}

void AttentionBlocks::mask(const View& scores, const Block& block, Range keys) const {
  const int32_t* const first = first_ + block.queries.begin;
  const int32_t* const end = end_ + block.queries.begin;
  const int64_t width = round_up(block.queries.size(), kPanel);
  const auto mask_keys = [&](int64_t from, int64_t to) {
    for (auto key = static_cast<int32_t>(from); key < to; ++key) {
      float* const row = scores.row<float>(key - keys.begin);
      for_lanes(width, [=](int64_t i) {
        const float score = row[i];
        const float started = first[i] <= key ? score : -INFINITY;
        row[i] = key < end[i] ? started : -INFINITY;
      });
    }
  };
  vectorized([&] {
    mask_keys(keys.begin, std::min(keys.end, block.common.begin));
    mask_keys(std::max(keys.begin, block.common.end), keys.end);
  });
}

}  // namespace weft::detail::cpu
