#include "weft/kernels/random.h"

#include "weft/kernels/cpu/cpu_kernels.h"
#include "weft/kernels/cpu/runs.h"
#include "weft/kernels/cpu/simd.h"

namespace weft::detail::cpu {
namespace {

constexpr int64_t kQuads = 32;
constexpr int64_t kBatch = 4 * kQuads;

/// Elements are made in whole batches, so that each goes through the same instructions wherever a shard is cut.
void make_batch(RandomOptions options, int64_t batch, float* values) {
  vectorized([&] {
    for_lanes(kQuads, [&](int64_t quad) {
      const formulas::Values<4> normal = formulas::normal_quad(options, batch * kQuads + quad);
      for (int64_t i = 0; i < 4; ++i) values[4 * quad + i] = normal.value[i];
    });
  });
}

}  // namespace

void CpuKernels::random_normal(const OutputOperands<>& args, RandomOptions options) {
  const Runs runs(args.out);
  workers_.split(runs.count(), runs.length(), [&](Range part) {
    runs.for_each(part, [&](int64_t row, Range cols) {
      float values[kRun + 2 * kBatch];
      const int64_t first = formulas::random_index(options, row, cols.begin);
      const int64_t skipped = first % kBatch;
      for (int64_t made = 0; made < skipped + cols.size(); made += kBatch) {
        make_batch(options, (first + made) / kBatch, values + made);
      }
      store(args.out, row, cols, values + skipped);
    });
  });
}

}  // namespace weft::detail::cpu
