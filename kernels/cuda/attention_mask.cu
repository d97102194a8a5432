#include "weft/kernels/cuda/attention_mask.cuh"

namespace weft::detail::cuda {
namespace {

/// A thread for each query, with sequences padded to whole groups. The first thread of a group summarises it.
__global__ void __launch_bounds__(kBlockThreads) attention_keys_kernel(Attention a, MaskTables tables) {
  const int64_t thread = int64_t{blockIdx.x} * kBlockThreads + threadIdx.x;
  const int64_t seq = a.options.seq, padded = groups_in(seq) * kWarpPositions;
  const int64_t sequence = thread / padded, query = thread % padded;
  const bool present = sequence < a.sequences() && query < seq;
  Span* seen = &shared<Span>() + threadIdx.x;
  *seen = Span::none();
  if (present) {
    const formulas::Interval keys = a.limits.keys_seen_by(a.options, sequence, query);
    if (!keys.empty()) *seen = Span::of(keys);
    tables.keys[sequence * seq + query] = *seen;
  }
  __syncthreads();
  if (!present || query % kWarpPositions != 0) return;
  Reach reach{seen[0], seen[0]};
  for (int i = 1; i < kWarpPositions; ++i) reach = reach.with({seen[i], seen[i]});
  tables.reaches[thread / kWarpPositions] = reach;
}

/// A warp for each group of keys. Ranges may come in any order, so it looks at every group of queries.
__global__ void __launch_bounds__(kBlockThreads) attention_queries_kernel(Attention a, MaskTables tables) {
  const int64_t index = (int64_t{blockIdx.x} * kBlockThreads + threadIdx.x) / kWarp;
  const int64_t key_groups = groups_in(a.options.keys()), sequence = index / key_groups;
  const int query_groups = sequence < a.sequences() ? groups_in(a.options.seq) : 0;
  const int first_key = index % key_groups * kWarpPositions;
  Span queries = Span::none();
  for (int group = threadIdx.x % kWarp; group < query_groups; group += kWarp) {
    if (!tables.reaches[sequence * query_groups + group].any.meets({first_key, first_key + kWarpPositions})) continue;
    queries = queries.hull({group * kWarpPositions, least<int>((group + 1) * kWarpPositions, a.options.seq)});
  }
  Span* found = &shared<Span>() + threadIdx.x;
  *found = queries;
  __syncthreads();
  if (query_groups == 0 || threadIdx.x % kWarp != 0) return;
  for (int lane = 1; lane < kWarp; ++lane) queries = queries.hull(found[lane]);
  tables.queries[index] = queries;
}

}  // namespace

MaskTables make_mask_tables(Queue& queue, const Attention& a) {
  if (!a.limits) return {};
  const auto grid_of = [](int64_t threads) {
    return Grid{ceil_div<int64_t>(threads, kBlockThreads), kBlockThreads, kBlockThreads * sizeof(Span)};
  };
  const int64_t query_groups = a.sequences() * groups_in(a.options.seq);
  MaskTables tables{.keys = static_cast<Span*>(queue.scratch(a.q.rows * sizeof(Span))),
                    .reaches = static_cast<Reach*>(queue.scratch(query_groups * sizeof(Reach)))};
  launch(queue, attention_keys_kernel, grid_of(query_groups * kWarpPositions), a, tables);
  if (!a.grad_out) return tables;

  const int64_t key_groups = a.sequences() * groups_in(a.options.keys());
  tables.queries = static_cast<Span*>(queue.scratch(key_groups * sizeof(Span)));
  launch(queue, attention_queries_kernel, grid_of(key_groups * kWarp), a, tables);
  return tables;
}

}  // namespace weft::detail::cuda
