#pragma once

#include "weft/kernels/row_formulas.h"

// Which keys a query sees, written once for every back end. Whatever the masks are, the answer is one interval.

namespace weft::formulas {

/// The keys that the options alone let a query see. Neither end falls as the query moves on.
WEFT_HOST_DEVICE inline Interval keys_seen_by(const AttentionOptions& options, int64_t query) {
  if (!options.causal) return {0, options.keys()};
  const int64_t end = query + 1 + options.keys() - options.seq;
  return Interval{options.window > 0 ? end - options.window : 0, end}.within(options.keys());
}

/// The queries that the options alone let see a key.
WEFT_HOST_DEVICE inline Interval queries_seeing(const AttentionOptions& options, int64_t key) {
  if (!options.causal) return {0, options.seq};
  const int64_t begin = key + options.seq - options.keys();
  const bool windowed = options.window > 0 && options.window < options.keys();
  return Interval{begin, windowed ? begin + options.window : options.seq}.within(options.seq);
}

/// The operands of Kernels::attention that narrow what each query sees. Any may be absent.
struct KeyLimits {
  View first_key, end_key, positions;

  WEFT_HOST_DEVICE explicit operator bool() const { return first_key || end_key || positions; }

  /// The keys that a query sees, by both the options and these limits. It is {0, 0} if there are none.
  WEFT_HOST_DEVICE Interval keys_seen_by(const AttentionOptions& options, int64_t sequence, int64_t query) const {
    const auto bound = [&](const View& view) { return view.row<int32_t>(sequence)[view.cols == 1 ? 0 : query]; };
    Interval keys = formulas::keys_seen_by(options, query);
    if (first_key) keys = keys.overlap({bound(first_key), keys.end});
    if (end_key) keys = keys.overlap({keys.begin, bound(end_key)});
    if (positions) keys = keys.overlap(document_of(options, sequence, query));
    return keys.empty() ? Interval{0, 0} : keys;
  }

 private:
  /// A causal query sees nothing past itself, so its document is taken to end there.
  WEFT_HOST_DEVICE Interval document_of(const AttentionOptions& options, int64_t sequence, int64_t query) const {
    const auto start_of = [&](int64_t token) {
      return token - *positions.row<int32_t>(sequence * options.seq + token);
    };
    // Starts never fall along a sequence, so bisection finds the first token whose document starts after the query.
    int64_t low = query + 1, high = options.causal ? low : options.seq;
    while (low < high) {
      const int64_t middle = low + (high - low) / 2;
      if (start_of(middle) > query) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return {start_of(query), low};
  }
};

}  // namespace weft::formulas
