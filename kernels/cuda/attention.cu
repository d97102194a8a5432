#include "weft/kernels/cuda/attention.cuh"

namespace weft::detail::cuda {
namespace {

template <class Tiles>
struct ForwardStages {
  typename Tiles::Owned q;
  typename Tiles::Met k[2], v[2];
};

/// The softmax is built as the keys go by: each row keeps its largest score so far, and sums relative to that.
template <class Tiles>
__global__ void __launch_bounds__(Tiles::kThreads, 1) attention_kernel(Attention a, MaskTables tables) {
  const int seq = a.options.seq, key_seq = a.options.keys();
  const Place place = Place::of_block(blockIdx.x, a, a.heads(), seq, Tiles::kOwned, true);
  const SequenceMask masks{a.options, tables, place.sequence};
  const View k = head_of(a.k, a.options, key_seq, place.sequence, formulas::kv_head_of(a.options, place.head));
  const View v = head_of(a.v, a.options, key_seq, place.sequence, formulas::kv_head_of(a.options, place.head));
  const int warp_row = warp_index() * kWarpPositions;
  const int own = place.first + warp_row;
  const float to_log2 = formulas::score_scale(a.options) * formulas::kLog2E;

  auto& tiles = shared<ForwardStages<Tiles>>();
  tiles.q.template start_load<Tiles::kThreads>(head_of(a.q, a.options, seq, place.sequence, place.head), place.first,
                                               0);
  ptx::commit_copies();

  Fragment<kWarpPositions, Tiles::kDim> out;
  float largest[] = {-INFINITY, -INFINITY};
  float total[] = {0, 0};  // Of this lane's columns.
  const Span met = masks.reach_of<Tiles::kOwned>(place.first).any;
  const int begin = met.begin, end = met.end;
  const Reach mine = masks.reach_of<kWarpPositions>(own);
#pragma unroll 1
  for (int key = begin - Tiles::kStep, stage = 1; key < end; key += Tiles::kStep, stage ^= 1) {
    // After the barrier these keys have arrived, and nobody still reads the other stage.
    ptx::wait_for_copies<0>();
    __syncthreads();
    if (const int next = key + Tiles::kStep; next < end) {
      tiles.k[stage ^ 1].template start_load<Tiles::kThreads>(k, next, 0);
      tiles.v[stage ^ 1].template start_load<Tiles::kThreads>(v, next, 0);
    }
    ptx::commit_copies();
    const Span keys{key, key + Tiles::kStep};
    if (!mine.any.meets(keys)) continue;

    Fragment<kWarpPositions, Tiles::kStep> scores;
    scores.template add_product<Tiles::kDim>(tiles.q.rows_from(warp_row), tiles.k[stage].rows_from(0));
    if (!mine.all.covers(keys)) mask<false>(scores, masks, own, key);

    const float before[] = {largest[0], largest[1]};
    scores.for_each([&](float score, int i, int /*j*/) { largest[i] = fmaxf(largest[i], score); });
    float base[2];
    float shrink[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      largest[i] = reduce_lanes(largest[i], scores.kLanesInRow, Larger{});
      base[i] = largest[i] == -INFINITY ? 0.0F : largest[i];  // The query's keys may not have begun yet.
      shrink[i] = exp2f((before[i] - base[i]) * to_log2);
      total[i] *= shrink[i];
    }
    scores.for_each([&](float& score, int i, int /*j*/) {
      score = exp2f((score - base[i]) * to_log2);
      total[i] += score;
    });
    out.for_each([&](float& value, int i, int /*j*/) { value *= shrink[i]; });
    out.add_product(scores, tiles.v[stage].cols_from(0));
  }
  ptx::wait_for_copies<0>();

  float* log_sum_exp = a.log_sum_exp + (place.sequence * a.heads() + place.head) * seq;
  float inverse[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    total[i] = reduce_lanes(total[i], out.kLanesInRow, Plus{});
    // For a query that sees no key, any finite statistic leaves the backward pass with probabilities of zero.
    const bool sees_none = total[i] == 0;
    inverse[i] = sees_none ? 0.0F : 1.0F / total[i];
    const int query = own + out.row(i);
    if (query < seq && out.col(0) == 0)
      log_sum_exp[query] = sees_none ? 0.0F : largest[i] * formulas::score_scale(a.options) + logf(total[i]);
  }
  out.for_each([&](float& value, int i, int /*j*/) { value *= inverse[i]; });
  out.write(part_of(head_of(a.out, a.options, seq, place.sequence, place.head), own, 0, kWarpPositions, Tiles::kDim));
}

}  // namespace

void attention(Queue queue, const Attention& operands) {
  const MaskTables tables = make_mask_tables(queue, operands);
  with_head_type(operands, [&](auto element, auto dim) {
    using Tiles = AttentionTiles<decltype(element), dim.value, 64>;
    static_assert(sizeof(ForwardStages<Tiles>) >= Tiles::kWarps * sizeof(Tile<float, kWarpPositions, Tiles::kDim>));
    const int64_t blocks =
        operands.sequences() * operands.heads() * ceil_div<int64_t>(operands.options.seq, Tiles::kOwned);
    launch(queue, attention_kernel<Tiles>, {blocks, Tiles::kThreads, sizeof(ForwardStages<Tiles>)}, operands, tables);
  });
}

}  // namespace weft::detail::cuda
