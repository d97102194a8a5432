#pragma once

#include "weft/kernels/cuda/grids.cuh"
#include "weft/kernels/cuda/launchers.h"
#include "weft/kernels/cuda/tile.cuh"
#include "weft/kernels/row_formulas.h"

// What blocked attention shares between its two directions. A block owns some positions of one head of one sequence,
// 16 to a warp, and walks over the positions that they meet. Nothing is written twice, so there are no atomics.

namespace weft::detail::cuda {

constexpr int kWarpPositions = 16;

/// Tiles for heads padded to D elements. Each is at most 16 KiB, so that six fit any GPU from sm_80 on.
template <class T, int D, int MostStep>
struct AttentionTiles {
  static constexpr int kDim = D;
  static constexpr int kOwned = least<int>(64, 16384 / (D * sizeof(T)));
  static constexpr int kStep = least(kOwned, MostStep);
  static constexpr int kWarps = kOwned / kWarpPositions;
  static constexpr int kThreads = kWarps * kWarp;
  using Owned = Tile<T, kOwned, D>;
  using Met = Tile<T, kStep, D>;
};

/// Calls body(T{}, D) with the operands' element type, and the integral_constant that their heads are padded to.
template <class Body>
void with_head_type(const Attention& a, Body body) {
  const auto with_size = [&](auto element) {
    if (a.options.head_dim <= 32) return body(element, std::integral_constant<int, 32>{});
    if (a.options.head_dim <= 64) return body(element, std::integral_constant<int, 64>{});
    if (a.options.head_dim <= 128) return body(element, std::integral_constant<int, 128>{});
    return body(element, std::integral_constant<int, kMaxHeadDim>{});
  };
  with_float_type(a.q.dtype, with_size);
}

/// The keys that a query sees or, if the block owns keys, the queries that see a key.
template <bool OwnsKeys>
__device__ formulas::Interval met_by(const AttentionOptions& options, int position) {
  return OwnsKeys ? formulas::queries_seeing(options, position) : formulas::keys_seen_by(options, position);
}

/// Rows are the positions from `own` on, and columns those from `met` on. Pairs that don't meet become -inf.
template <bool OwnsKeys, int Cols>
__device__ void mask(Fragment<kWarpPositions, Cols>& scores, const AttentionOptions& options, int own, int met) {
  const auto columns = [&](int row) {
    const formulas::Interval positions = met_by<OwnsKeys>(options, own + row);
    return int2{static_cast<int>(positions.begin) - met, static_cast<int>(positions.end) - met};
  };
  if (columns(kWarpPositions - 1).x <= 0 && columns(0).y >= Cols) return;
  const int2 visible[] = {columns(scores.row(0)), columns(scores.row(1))};
  scores.for_each([&](float& score, int i, int j) {
    if (scores.col(j) < visible[i].x || scores.col(j) >= visible[i].y) score = -INFINITY;
  });
}

/// The positions that this block owns.
struct Place {
  int64_t sequence;
  int64_t head;
  int first;

  /// Blocks start in the order of their index, so under a causal mask those with the most to do come first.
  __device__ static Place of_block(unsigned block, const Attention& a, unsigned heads, int owned, bool last_first) {
    const unsigned all_heads = a.sequences() * heads;
    const int tile = block / all_heads;
    const int last = (static_cast<int>(a.options.seq) - 1) / owned;
    return {block % all_heads / heads, block % heads, (last_first ? last - tile : tile) * owned};
  }
};

/// One head of one sequence: [seq, head_dim].
__device__ inline View head_of(const View& view, const AttentionOptions& options, int64_t sequence, int64_t head) {
  return part_of(view, sequence * options.seq, head * options.head_dim, options.seq, options.head_dim);
}

}  // namespace weft::detail::cuda
