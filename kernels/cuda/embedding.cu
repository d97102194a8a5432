#include "weft/kernels/cuda/grids.cuh"
#include "weft/kernels/cuda/launchers.h"

namespace weft::detail::cuda {
namespace {

// Going backward, every token looks at every other of the same launch, so launches are short and the work stays linear.
constexpr int64_t kTokensInLaunch = 2048;
constexpr int kMatchesInFlight = 8;

/// Absent if the shard does not have the id.
__device__ View row_for(const View& table, int32_t id, VocabularyShard shard) {
  return id < shard.first ? View{} : part_of(table, id - shard.first, 0, 1, table.cols);
}

__global__ void __launch_bounds__(kBlockThreads)
    embedding_kernel(View ids, View table, View out, VocabularyShard shard) {
  const Position at = pack_position(out.cols);
  if (at.row >= out.rows) return;
  const int32_t id = *ids.row<int32_t>(at.row);
  const bool known = id >= 0 && id < shard.size;
  store(out, at.row, at.col, known ? load(row_for(table, id, shard), 0, at.col) : make_pack([](int) { return NAN; }));
}

/// Walks through the tokens that have one id. The whole warp must use it together.
struct Matches {
  /// In order, and then ids.rows for ever.
  __device__ int next() {
    for (; found == 0; scanned += kWarp) {
      if (scanned >= ids.rows) return ids.rows;
      const int token = scanned + threadIdx.x % kWarp;
      found = __ballot_sync(kWholeWarp, token < ids.rows && *ids.row<int32_t>(token) == id);
    }
    const int token = scanned - kWarp + __ffs(found) - 1;
    found &= found - 1;
    return token;
  }

  const View& ids;
  int32_t id;
  int scanned = 0;
  unsigned found = 0;  ///< A bit for each match still to come among the last 32 tokens scanned.
};

/// A warp has 32 vectors of one token. The first token with an id sums for all that have it, in their order, so no two
/// warps write to one place and no atomics are needed.
template <class V>
__global__ void __launch_bounds__(kBlockThreads, 4)
    embedding_backward_kernel(EmbeddingBackwardOperands<> args, VocabularyShard shard, unsigned warps_per_token) {
  const unsigned warp = blockIdx.x * (kBlockThreads / kWarp) + threadIdx.x / kWarp;
  const int token = warp / warps_per_token, index = warp % warps_per_token * kWarp + threadIdx.x % kWarp;
  const int tokens = args.ids.rows, vectors = args.grad_out.cols / V::kWidth;
  if (token >= tokens) return;
  Matches matches{args.ids, *args.ids.row<int32_t>(token)};
  const int64_t row = matches.id - shard.first;
  if (row < 0 || row >= args.grad_table.rows || matches.id == shard.padding_id || matches.next() != token) return;

  const auto grad_of = [&](int match) {
    return row_of<V>(args.grad_out, match, vectors).only_if(match < tokens).load(index);
  };
  const auto target = row_of<typename V::Floats>(args.grad_table, row, vectors);
  const auto old = target.load(index);
  const V own = grad_of(token);
  typename V::Floats total{};
  for (int match[kMatchesInFlight]; (match[0] = matches.next()) < tokens;) {
    unrolled<kMatchesInFlight - 1>([&](int k) { match[k + 1] = matches.next(); });
    V terms[kMatchesInFlight];
    unrolled<kMatchesInFlight>([&](int k) { terms[k] = grad_of(match[k]); });
    for (const V& term : terms) total = V::Floats::of([&](int i) { return total[i] + term[i]; });
  }
  target.store(index, V::Floats::of([&](int i) { return old[i] + (own[i] + total[i]); }));
}

}  // namespace

void embedding(Queue queue, const EmbeddingOperands<>& args, VocabularyShard shard) {
  launch(queue, embedding_kernel, pack_grid(args.out.rows, args.out.cols), args.ids, args.table, args.out, shard);
}

void embedding_backward(Queue queue, const EmbeddingBackwardOperands<>& args, VocabularyShard shard) {
  if (!args.grad_table.accumulate) map(queue, formulas::Fill{}, {&args.grad_table, 1});
  const int64_t cols = args.grad_out.cols;
  with_vector(args.grad_out.dtype, fills_vectors(cols, {args.grad_out, args.grad_table}), [&]<class V>(V /*type*/) {
    const int64_t warps_per_token = ceil_div<int64_t>(cols / V::kWidth, kWarp);
    for (int64_t first = 0; first < args.ids.rows; first += kTokensInLaunch) {
      EmbeddingBackwardOperands<> part = args;
      part.grad_out = part_of(args.grad_out, first, 0, kTokensInLaunch, cols);
      part.ids = part_of(args.ids, first, 0, kTokensInLaunch, 1);
      const int warps = small_count(part.ids.rows * warps_per_token, "warps for an embedding's gradient");
      launch(queue, embedding_backward_kernel<V>, {ceil_div(warps, kBlockThreads / kWarp)}, part, shard,
             warps_per_token);
    }
  });
}

}  // namespace weft::detail::cuda
