#include "weft/kernels/cuda/grids.cuh"
#include "weft/kernels/cuda/launchers.h"
#include "weft/kernels/row_formulas.h"

namespace weft::detail::cuda {
namespace {

constexpr int kHeadsInGroup = 4;

struct RopeShape {
  int half;  ///< Vectors in half a head.
  int heads;
  unsigned groups;
  unsigned first_position;
};

/// A thread takes a vector from the first half of a head and its partner from the second, for each head of a group.
/// They all turn by the same angles. It reads everything before it writes, so `out` may be `x`.
template <class V>
__global__ void __launch_bounds__(kBlockThreads) rope_kernel(RopeOperands<> args, RopeShape shape, float sign) {
  const unsigned thread = blockIdx.x * kBlockThreads + threadIdx.x;
  const unsigned token = thread / shape.half / shape.groups;
  if (token >= args.x.rows) return;
  const int first_head = thread / shape.half % shape.groups * kHeadsInGroup, index = thread % shape.half;
  const int head_size = 2 * shape.half, count = least(shape.heads - first_head, kHeadsInGroup) * head_size;
  const Row<V> from = row_of<V>(args.x, token, count, first_head * head_size);
  const Row<V> to = row_of<V>(args.out, token, count, first_head * head_size);

  const auto table_rows = static_cast<unsigned>(args.table.rows);
  unsigned position =
      args.positions ? *args.positions.row<int32_t>(token) : (shape.first_position + token) % table_rows;
  if (position >= table_rows) position = 0, sign = NAN;  // A negative position has wrapped round.
  const auto* angles = row_of<typename V::Floats>(args.table, position, head_size).data;
  const auto cosine = angles[index], sine = angles[shape.half + index];
  V halves[kHeadsInGroup][2];
  const auto for_halves = [&](auto body) {
    unrolled<2 * kHeadsInGroup>([&](int n) { body(n / 2, n % 2, n * shape.half + index); });
  };
  for_halves([&](int head, int side, int at) { halves[head][side] = from.load(at); });
  for_halves([&](int head, int side, int at) {
    to.store(at, V::of([&](int i) {
               return formulas::rotate(halves[head][0][i], halves[head][1][i], cosine[i], sign * sine[i]).value[side];
             }));
  });
}

}  // namespace

void rope(Queue queue, const RopeOperands<>& args, RopeOptions options) {
  if (args.x.size() == 0) return;
  const int heads = small_count(args.x.cols, "columns to rotate") / args.table.cols;
  const unsigned first_position = options.first_token % small_count(args.table.rows, "positions");
  with_vector(
      args.x.dtype, fills_vectors(args.table.cols / 2, {args.x, args.table, args.out}), [&]<class V>(V /*type*/) {
        const RopeShape shape{static_cast<int>(args.table.cols / 2 / V::kWidth), heads,
                              ceil_div<unsigned>(heads, kHeadsInGroup), first_position};
        const int threads = small_count(args.x.rows * shape.groups * shape.half, "threads for RoPE");
        launch(queue, rope_kernel<V>, {ceil_div(threads, kBlockThreads)}, args, shape, options.inverse ? -1.0F : 1.0F);
      });
}

}  // namespace weft::detail::cuda
