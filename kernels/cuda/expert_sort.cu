// A counting sort with no atomics. The pairs are cut into chunks, and a pair's row is the sum of three numbers: the
// rows of earlier experts, its expert's rows in earlier chunks, and its expert's rows before it in its own chunk.

#include <bit>

#include "weft/kernels/cuda/launch.cuh"
#include "weft/kernels/cuda/launchers.h"
#include "weft/kernels/experts.h"

namespace weft::detail::cuda {
namespace {

struct ExpertSort {
  SortByExpertOperands<> args;
  ExpertShard shard;
  int pairs;
  int chunk_size;  ///< A whole number of warps.
  int key_bits;    ///< Enough to tell the groups apart.
  View counts;     ///< i32 [groups, chunks]

  /// The group that a pair goes to, or else the negative number that stands for it in `places`.
  __device__ int group_of(int pair) const {
    const int32_t choice = formulas::element_at<int32_t>(args.choices, pair);
    if (choice >= shard.size) return formulas::kUnknownExpert;
    const int64_t group = choice - shard.first;
    return group >= 0 && group < counts.rows ? static_cast<int>(group) : formulas::kNoPlace;
  }
};

/// A warp for each chunk. It counts the chunk's pairs by group, and leaves in `places` how many came before each.
__global__ void __launch_bounds__(kBlockThreads) count_choices_kernel(ExpertSort sort) {
  const int chunk = blockIdx.x * (kBlockThreads / kWarp) + threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  if (chunk >= sort.counts.cols) return;
  const int end = least((chunk + 1) * sort.chunk_size, sort.pairs);
  for (int first = chunk * sort.chunk_size; first < end; first += kWarp) {
    const int pair = first + lane, group = pair < end ? sort.group_of(pair) : formulas::kNoPlace;
    unsigned peers = __ballot_sync(kWholeWarp, group >= 0);  // The lanes that have this lane's group.
    for (int bit = 0; bit < sort.key_bits; ++bit) {
      const bool set = (group >> bit & 1) != 0;
      const unsigned lanes = __ballot_sync(kWholeWarp, set);
      peers &= set ? lanes : ~lanes;
    }
    const int before = group >= 0 ? sort.counts.row<int32_t>(group)[chunk] + __popc(peers & ((1U << lane) - 1)) : group;
    if (pair < end) formulas::element_at<int32_t>(sort.args.places, pair) = before;
    __syncwarp();
    if (group >= 0 && peers >> lane == 1) sort.counts.row<int32_t>(group)[chunk] = before + 1;
    __syncwarp();
  }
}

/// A block for each row. It replaces each element by the sum of those before it, and writes the row's total.
__global__ void __launch_bounds__(kBlockThreads) prefix_sums_kernel(View rows, int32_t* totals) {
  int32_t* const row = rows.row<int32_t>(blockIdx.x);
  const int cols = rows.cols, thread = threadIdx.x, length = ceil_div(cols, kBlockThreads);
  const int begin = least(thread * length, cols), end = least(begin + length, cols);
  int32_t* const sums = &shared<int32_t>();
  int32_t sum = 0;
  for (int col = begin; col < end; ++col) sum += row[col];
  sums[thread] = sum;
  __syncthreads();
  sum = 0;
  for (int other = 0; other < least(thread, cols); ++other) sum += sums[other];
  for (int col = begin; col < end; ++col) {
    const int32_t count = row[col];
    row[col] = sum;
    sum += count;
  }
  if (thread == kBlockThreads - 1) totals[blockIdx.x] = sum;
}

__global__ void __launch_bounds__(kBlockThreads) place_choices_kernel(ExpertSort sort) {
  const int pair = blockIdx.x * kBlockThreads + threadIdx.x;
  const int group = pair < sort.pairs ? sort.group_of(pair) : formulas::kNoPlace;
  if (group < 0) return;
  int32_t& place = formulas::element_at<int32_t>(sort.args.places, pair);
  place += sort.args.offsets.row<int32_t>(0)[group] + sort.counts.row<int32_t>(group)[pair / sort.chunk_size];
  formulas::element_at<int32_t>(sort.args.sources, place) = pair;
}

}  // namespace

void sort_by_expert(Queue queue, const SortByExpertOperands<>& args, ExpertShard shard) {
  constexpr int kLeastChunk = 512;  // With more experts than this the chunks grow, so counts never far outnumber pairs.
  const int pairs = small_count(args.choices.size(), "choices of experts");
  const int groups = small_count(args.offsets.cols - 1, "experts");
  const int chunk_size = round_up(most(groups, kLeastChunk), kWarp), chunks = ceil_div(pairs, chunk_size);
  const auto key_bits = static_cast<int>(std::bit_width<unsigned>(most(groups - 1, 0)));
  const ExpertSort sort{args, shard, pairs, chunk_size, key_bits, queue.scratch(groups, chunks, DType::i32)};
  const auto prefix_sums = [&](const View& rows, int32_t* totals) {
    launch(queue, prefix_sums_kernel, {rows.rows, kBlockThreads, kBlockThreads * sizeof(int32_t)}, rows, totals);
  };
  int32_t* const offsets = args.offsets.row<int32_t>(0);

  map(queue, formulas::Fill{}, {&sort.counts, 1});
  launch(queue, count_choices_kernel, {ceil_div(chunks, kBlockThreads / kWarp)}, sort);
  prefix_sums(sort.counts, offsets);
  prefix_sums({offsets, 1, groups, groups, DType::i32}, offsets + groups);
  launch(queue, place_choices_kernel, {ceil_div(pairs, kBlockThreads)}, sort);
}

}  // namespace weft::detail::cuda
