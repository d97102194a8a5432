#include <atomic>

#include "weft/kernels/cpu/cpu_kernels.h"
#include "weft/kernels/cpu/gemm.h"
#include "weft/kernels/experts.h"

// Each group is an ordinary GEMM, and all are tasks of one round of the threads. A small group is a single task, and a
// large one is cut into as many as one for each thread, so the threads stay busy however uneven the groups are.
// A small group takes about as long to read its weights as to multiply by them. So a thread claims its next task before
// it starts the present one, and fetches those weights meanwhile.

namespace weft::detail::cpu {
namespace {

/// The scratch memory that a group of any size may need, so that no later routing allocates.
int64_t scratch_for_any_group(const GroupedGemmOperands<>& args, GemmOptions options) {
  constexpr int64_t kLargestBlock = 2048;  // A larger GEMM has more blocks, and none of a new size.
  int64_t bytes = 0;
  for (int64_t rows = 1; rows <= std::min(args.a.rows, kLargestBlock); ++rows) {
    bytes = std::max(bytes, SharedGemm{formulas::gemm_of_group(args, options, 0, 0, rows), options}.scratch_bytes());
  }
  return bytes;
}

}  // namespace

void CpuKernels::grouped_gemm(const GroupedGemmOperands<>& args, GemmOptions options) {
  const formulas::Groups groups(args.offsets, options.first_row, args.a.rows);
  if (args.out.size() == 0 || groups.count == 0) return;
  const bool clears_empty_groups = options.transpose_a && !args.out.accumulate;
  constexpr int64_t kTasksPerThread = 16;  // The threads then finish within a few percent of each other.
  const int64_t live = groups.live_rows(), grain = live / (kTasksPerThread * workers_.threads()) + 1;
  const auto first_task = [&](int group) { return groups.first_task(group, grain); };
  const auto gemm_of = [&](int group) {
    return SharedGemm{
        formulas::gemm_of_group(args, options, group, groups.start(group), groups.start(group + 1)), options,
        static_cast<int>(std::min<int64_t>(first_task(group + 1) - first_task(group), workers_.threads()))};
  };
  const auto has_work = [&](const SharedGemm& gemm) { return gemm.args.a.rows > 0 || clears_empty_groups; };

  const int with_work = live > 0 || clears_empty_groups ? groups.count : 0;
  int64_t& bytes = grouped_scratch_[{args.a.rows, args.a.cols, args.out.cols, args.a.dtype, args.out.dtype,
                                     options.transpose_a, options.transpose_b, options.quantized}];
  if (bytes == 0) bytes = scratch_for_any_group(args, options);
  for (int group = 0; group < with_work; ++group) {
    if (const SharedGemm gemm = gemm_of(group); has_work(gemm)) bytes = std::max(bytes, gemm.scratch_bytes());
  }

  std::atomic<int64_t> unclaimed = 0;
  const auto claim = [&]() -> std::optional<SharedGemm> {
    for (int64_t task = unclaimed++; task < first_task(with_work); task = unclaimed++) {
      const int group = groups.group_of_task(task, grain);
      SharedGemm gemm = gemm_of(group);
      gemm.share = static_cast<int>(task - first_task(group));
      if (has_work(gemm) && gemm.share < gemm.shares) return gemm;
    }
    return std::nullopt;
  };
  workers_.run(
      std::min<int64_t>(first_task(with_work), workers_.threads()),
      [&](Scratch& scratch) { return Scratch(scratch.take<std::byte>(bytes)); },
      [&](int64_t /*task*/, Scratch scratch) {
        for (std::optional<SharedGemm> next = claim(); next;) {
          const SharedGemm gemm = *next;
          // Near the end, a task that is claimed early would wait here while another thread had nothing to do.
          const bool looks_ahead = first_task(with_work) - unclaimed > 2 * workers_.threads();
          next = looks_ahead ? claim() : std::nullopt;
          gemm.run(scratch, next);
          if (!looks_ahead) next = claim();
        }
      });
}

}  // namespace weft::detail::cpu
