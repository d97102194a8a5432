#pragma once

#include "weft/kernels/cuda/launch.cuh"
#include "weft/kernels/cuda/launchers.h"

// What attention's kernels ask of the mask, so that they can skip the tiles that it removes and leave alone those that
// it keeps whole. A causal band answers by arithmetic. Masks that are tensors are first summarised in small tables.

namespace weft::detail::cuda {

/// A warp owns a group of this many positions. The tables have an entry for each group.
constexpr int kWarpPositions = 16;

/// A formulas::Interval in half of the registers.
struct alignas(8) Span {
  int begin;
  int end;

  __device__ static Span of(formulas::Interval interval) {
    return {static_cast<int>(interval.begin), static_cast<int>(interval.end)};
  }
  /// It stays empty under `meets` and `covers`, and changes no hull.
  __device__ static Span none() { return {kMaxSeq, 0}; }

  __device__ bool contains(int index) const { return begin <= index && index < end; }
  __device__ bool meets(Span other) const { return begin < other.end && other.begin < end; }
  __device__ bool covers(Span other) const { return begin <= other.begin && other.end <= end; }
  __device__ Span hull(Span other) const { return {least(begin, other.begin), most(end, other.end)}; }
  __device__ Span overlap(Span other) const { return {most(begin, other.begin), least(end, other.end)}; }
};

/// The keys of some queries.
struct alignas(16) Reach {
  Span any;  ///< Covers all that any of them sees.
  Span all;  ///< Those that all of them see.

  __device__ Reach with(Reach other) const { return {any.hull(other.any), all.overlap(other.all)}; }
};

WEFT_HOST_DEVICE inline int64_t groups_in(int64_t length) { return ceil_div<int64_t>(length, kWarpPositions); }

/// In scratch memory, and null for a call that has no KeyLimits.
struct MaskTables {
  Span* keys = nullptr;      ///< [sequence, query]
  Reach* reaches = nullptr;  ///< [sequence, group of queries]
  Span* queries = nullptr;   ///< [sequence, group of keys]: covers the queries that see any. Only going backward.
};

/// Queues the kernels that fill the tables. Nothing comes back to the host.
MaskTables make_mask_tables(Queue& queue, const Attention& a);

/// The mask of one sequence. Queries past its end see nothing. Runs of positions are whole groups.
struct SequenceMask {
  const AttentionOptions& options;
  const MaskTables& tables;
  int64_t sequence;

  __device__ Span keys_of(int query) const {
    if (query >= options.seq) return Span::none();
    return tables.keys ? tables.keys[sequence * options.seq + query] : Span::of(formulas::keys_seen_by(options, query));
  }

  /// Of the `Count` queries from `first` on.
  template <int Count>
  __device__ Reach reach_of(int first) const {
    const int seq = options.seq;
    if (first >= seq) return {Span::none(), Span::none()};
    const int last = least(first + Count, seq) - 1;
    Reach reach;
    if (tables.keys) {
      const Reach* groups = tables.reaches + sequence * groups_in(seq);
      reach = groups[first / kWarpPositions];
#pragma unroll
      for (int i = kWarpPositions; i < Count; i += kWarpPositions) {
        reach = reach.with(groups[least(first + i, last) / kWarpPositions]);
      }
    } else {
      const Span earliest = keys_of(first), latest = keys_of(last);
      reach = {earliest.hull(latest), earliest.overlap(latest)};
    }
    if (first + Count > seq) reach.all = Span::none();
    return reach;
  }

  /// Covers the queries that see any of the `Count` keys from `first` on. It begins where a group does.
  template <int Count>
  __device__ Span queries_seeing(int first) const {
    const int last = least<int>(first + Count, options.keys()) - 1;
    Span span = Span::none();
    if (tables.keys) {
      const Span* groups = tables.queries + sequence * groups_in(options.keys());
      for (int key = first; key <= last; key += kWarpPositions) span = span.hull(groups[key / kWarpPositions]);
    } else {
      span = Span::of(formulas::queries_seeing(options, first)).hull(Span::of(formulas::queries_seeing(options, last)));
    }
    return {span.begin / kWarpPositions * kWarpPositions, span.end};
  }
};

}  // namespace weft::detail::cuda
