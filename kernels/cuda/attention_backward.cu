// With P the softmax, dS = P * (dO vᵀ - delta) and delta the row sums of dO * O:
//   dq = dS k    dk = dSᵀ q    dv = Pᵀ dO
// One kernel owns queries and sums over keys; its mirror image owns keys and sums over queries. Each recomputes P.

#include "weft/kernels/cuda/attention.cuh"

namespace weft::detail::cuda {
namespace {

/// `delta` is laid out like log_sum_exp.
__global__ void __launch_bounds__(kBlockThreads) attention_delta_kernel(Attention a, float* delta) {
  const Runs heads{a.heads(), a.options.head_dim};
  const View out = heads.of(a.out, team_index());
  const View grad_out = heads.of(a.grad_out, team_index());
  float total = 0;
  for_my_packs(out.cols, [&](int64_t col) { total += sum_of(load(out, 0, col) * load(grad_out, 0, col)); });
  total = reduce_team(total, Plus{});

  const int64_t token = team_index() / heads.per_row;
  const int64_t head = team_index() % heads.per_row;
  const int64_t seq = a.options.seq;
  if (out && leads_team()) delta[(token / seq * heads.per_row + head) * seq + token % seq] = total;
}

/// The first of each pair is q or k, and the second the dO or v that goes with it.
template <class Tiles>
struct BackwardStages {
  typename Tiles::Owned owned[2];
  typename Tiles::Met met[2][2];
};

/// Registers hold this many columns of a gradient. Wider heads take several blocks.
template <class Tiles>
constexpr int kGradientCols = least(Tiles::kDim, 128);

template <class Tiles, bool OwnsKeys>
__global__ void __launch_bounds__(Tiles::kThreads, 1)
    attention_backward_kernel(Attention a, MaskTables tables, const float* delta) {
  constexpr int kCols = kGradientCols<Tiles>;
  constexpr int kParts = Tiles::kDim / kCols;
  const AttentionOptions& options = a.options;
  const int seq = options.seq, key_seq = options.keys();
  const int own_length = OwnsKeys ? key_seq : seq, met_length = OwnsKeys ? seq : key_seq;
  const int64_t heads = a.heads();
  const Place place =
      Place::of_block(blockIdx.x / kParts, a, OwnsKeys ? a.kv_heads() : heads, own_length, Tiles::kOwned, !OwnsKeys);
  const SequenceMask masks{options, tables, place.sequence};
  const auto own_head = [&](const View& view) {
    return head_of(view, options, own_length, place.sequence, place.head);
  };
  const int first_col = blockIdx.x % kParts * kCols;
  const int warp_row = warp_index() * kWarpPositions;
  const int own = place.first + warp_row;
  const float scale = formulas::score_scale(options);

  // A query head meets one KV head. A KV head meets those of its group that are here, which may be none.
  const formulas::Interval readers = formulas::heads_reading(options, place.head, heads);
  const int first_met = OwnsKeys ? readers.begin : formulas::kv_head_of(options, place.head);
  const int end_met = OwnsKeys ? readers.end : first_met + 1;

  auto& tiles = shared<BackwardStages<Tiles>>();
  tiles.owned[0].template start_load<Tiles::kThreads>(own_head(OwnsKeys ? a.k : a.q), place.first, 0);
  tiles.owned[1].template start_load<Tiles::kThreads>(own_head(OwnsKeys ? a.v : a.grad_out), place.first, 0);
  ptx::commit_copies();

  Fragment<kWarpPositions, kCols> grad;
  Fragment<kWarpPositions, kCols> grad_v;
  const Span span =
      OwnsKeys ? masks.queries_seeing<Tiles::kOwned>(place.first) : masks.reach_of<Tiles::kOwned>(place.first).any;
  const int begin = span.begin, end = span.end;
#pragma unroll 1
  for (int met_head = first_met, stage = 0; met_head < end_met; ++met_head) {
    const View met[] = {head_of(OwnsKeys ? a.q : a.k, options, met_length, place.sequence, met_head),
                        head_of(OwnsKeys ? a.grad_out : a.v, options, met_length, place.sequence, met_head)};
    const int64_t statistics = (place.sequence * heads + (OwnsKeys ? met_head : place.head)) * seq;
#pragma unroll 1
    for (int other = begin - Tiles::kStep; other < end; other += Tiles::kStep, stage ^= 1) {
      // After the barrier these positions have arrived, and nobody still reads the other stage.
      ptx::wait_for_copies<0>();
      __syncthreads();
      if (const int next = other + Tiles::kStep; next < end) {
        tiles.met[stage ^ 1][0].template start_load<Tiles::kThreads>(met[0], next, 0);
        tiles.met[stage ^ 1][1].template start_load<Tiles::kThreads>(met[1], next, 0);
      }
      ptx::commit_copies();
      if (other < begin) continue;
      const int first_query = OwnsKeys ? other : own, first_key = OwnsKeys ? own : other;
      const Reach reach = masks.reach_of<(OwnsKeys ? Tiles::kStep : kWarpPositions)>(first_query);
      const Span keys{first_key, first_key + (OwnsKeys ? kWarpPositions : Tiles::kStep)};
      if (!reach.any.meets(keys)) continue;

      Fragment<kWarpPositions, Tiles::kStep> p;
      Fragment<kWarpPositions, Tiles::kStep> ds;
      p.template add_product<Tiles::kDim>(tiles.owned[0].rows_from(warp_row), tiles.met[stage][0].rows_from(0));
      ds.template add_product<Tiles::kDim>(tiles.owned[1].rows_from(warp_row), tiles.met[stage][1].rows_from(0));
      if (!reach.all.covers(keys)) mask<OwnsKeys>(p, masks, first_query, first_key);
      p.for_each([&](float& value, int i, int j) {
        // Queries past the end borrow the last one's statistics; they are masked.
        const int64_t query = statistics + least(OwnsKeys ? other + p.col(j) : own + p.row(i), seq - 1);
        value = formulas::exponential(value * scale - a.log_sum_exp[query]);
        ds(i, j) = formulas::score_gradient(value, ds(i, j), delta[query]);
      });
      grad.add_product(ds, tiles.met[stage][0].cols_from(first_col));
      if constexpr (OwnsKeys) grad_v.add_product(p, tiles.met[stage][1].cols_from(first_col));
    }
  }
  ptx::wait_for_copies<0>();

  const auto mine = [&](const View& view) { return part_of(own_head(view), own, first_col, kWarpPositions, kCols); };
  grad.for_each([&](float& value, int /*i*/, int /*j*/) { value *= scale; });
  grad.write(mine(OwnsKeys ? a.grad_k : a.grad_q));
  if constexpr (OwnsKeys) grad_v.write(mine(a.grad_v));
}

}  // namespace

void attention_backward(Queue queue, const Attention& operands) {
  const int64_t queries = operands.q.rows * operands.heads();
  auto* delta = static_cast<float*>(queue.scratch(queries * sizeof(float)));
  launch(queue, attention_delta_kernel, team_grid(queries, operands.options.head_dim), operands, delta);

  const MaskTables tables = make_mask_tables(queue, operands);
  with_head_type(operands, [&](auto element, auto dim) {
    using Tiles = AttentionTiles<decltype(element), dim.value, 32>;
    constexpr size_t kBytes = sizeof(BackwardStages<Tiles>);
    static_assert(kBytes >= Tiles::kWarps * sizeof(Tile<float, kWarpPositions, kGradientCols<Tiles>>));
    const auto grid = [&](int64_t heads, int64_t length) {
      const int64_t tiles = operands.sequences() * heads * ceil_div<int64_t>(length, Tiles::kOwned);
      return Grid{tiles * (Tiles::kDim / kGradientCols<Tiles>), Tiles::kThreads, kBytes};
    };
    launch(queue, attention_backward_kernel<Tiles, false>, grid(operands.heads(), operands.options.seq), operands,
           tables, delta);
    launch(queue, attention_backward_kernel<Tiles, true>, grid(operands.kv_heads(), operands.options.keys()), operands,
           tables, delta);
  });
}

}  // namespace weft::detail::cuda
