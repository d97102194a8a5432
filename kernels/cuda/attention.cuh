#pragma once

#include "weft/kernels/cuda/attention_mask.cuh"
#include "weft/kernels/cuda/grids.cuh"
#include "weft/kernels/cuda/launchers.h"
#include "weft/kernels/cuda/tile.cuh"
#include "weft/kernels/row_formulas.h"

// What blocked attention shares between its two directions. A block owns some positions of one head of one sequence,
// 16 to a warp, and walks over the positions that they meet. Nothing is written twice, so there are no atomics.

namespace weft::detail::cuda {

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

/// Sets to -inf the scores of the pairs that don't meet. Rows are queries and columns keys or, if the block owns keys,
/// the other way round. They start at `query` and `key`.
template <bool OwnsKeys, int Cols>
__device__ void mask(Fragment<kWarpPositions, Cols>& scores, const SequenceMask& masks, int query, int key) {
  if constexpr (OwnsKeys) {
#pragma unroll
    for (int j = 0; j < scores.kMyCols; ++j) {
      const Span seen = masks.keys_of(query + scores.col(j));
#pragma unroll
      for (int i = 0; i < scores.kMyRows; ++i) {
        if (!seen.contains(key + scores.row(i))) scores(i, j) = -INFINITY;
      }
    }
  } else {
    const Span seen[] = {masks.keys_of(query + scores.row(0)), masks.keys_of(query + scores.row(1))};
    scores.for_each([&](float& score, int i, int j) {
      if (!seen[i].contains(key + scores.col(j))) score = -INFINITY;
    });
  }
}

/// The positions that this block owns.
struct Place {
  int64_t sequence;
  int64_t head;
  int first;

  /// Blocks start in the order of their index, so under a causal mask those with the most to do come first.
  __device__ static Place of_block(unsigned block, const Attention& a, unsigned heads, int length, int owned,
                                   bool last_first) {
    const unsigned all_heads = a.sequences() * heads;
    const int tile = block / all_heads;
    const int last = (length - 1) / owned;
    return {block % all_heads / heads, block % heads, (last_first ? last - tile : tile) * owned};
  }
};

/// One head of one sequence that has `length` rows: [length, head_dim].
__device__ inline View head_of(const View& view, const AttentionOptions& options, int length, int64_t sequence,
                               int64_t head) {
  return part_of(view, sequence * length, head * options.head_dim, length, options.head_dim);
}

}  // namespace weft::detail::cuda
