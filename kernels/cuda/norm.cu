// A team normalises a run: a row, or one head of it. It passes over the run first for a sum and then for the results.
// Centring takes one more pass, so that a large mean costs the variance no precision.
//
// An aligned run is read once, and stays in the team's registers between passes. Any other run, or one too long for
// the registers, is read in single elements, a piece at a time, and later passes find it in cache.

#include "weft/kernels/cuda/grids.cuh"
#include "weft/kernels/cuda/launchers.h"
#include "weft/kernels/row_formulas.h"

namespace weft::detail::cuda {
namespace {

constexpr int kLargestNormTeam = 512;

template <class V>
constexpr bool kStaysInRegisters = V::kWidth > 1;

struct NormShape {
  unsigned runs;
  unsigned runs_per_row;
  int vectors;      ///< In a run.
  float per_width;  ///< One over the elements in a run.
};

/// Where a run lies in each operand. One past the last is empty, so that its team can still take part in reductions.
template <class V>
struct NormRun {
  __device__ NormRun(const NormShape& shape, unsigned index)
      : row(least(index, shape.runs - 1) / shape.runs_per_row),
        head(least(index, shape.runs - 1) % shape.runs_per_row),
        count(index < shape.runs ? shape.vectors : 0) {}

  __device__ Row<V> of(const View& view) const { return row_of<V>(view, row, count, int64_t{head} * count); }
  __device__ Row<V> of_optional(const View& view) const {
    const int present = view ? count : 0;
    return row_of<V>(view, row, present, int64_t{head} * present);
  }
  /// Its element of a [rows, runs_per_row] matrix.
  __device__ float& cell_of(const View& view) const { return view.row<float>(row)[head]; }

  unsigned row, head;
  int count;
};

/// Calls body(first) for each piece of a run, where `first` is the first vector of this thread's batch.
template <class V, class Body>
__device__ void for_pieces(const NormShape& shape, Body body) {
  if constexpr (kStaysInRegisters<V>) {
    body(threadIdx.x);
  } else {
#pragma unroll 1
    for (int piece = 0; piece < shape.vectors; piece += piece_size<V>()) body(piece + threadIdx.x);
  }
}

/// Gets a batch back for a later pass.
template <class V>
__device__ void revisit(Batch<V>& batch, const Row<V>& row, int first) {
  if constexpr (!kStaysInRegisters<V>) batch = row.load_batch(first);
}

/// Makes the compiler widen a batch of bf16 again where it is next used. It would otherwise keep the floats of the last
/// pass, which take twice the registers, and spill. blockIdx.y is always zero, but the compiler can't know that.
template <class V>
__device__ void forget_floats(Batch<V>& batch) {
  if constexpr (V::kWidth == 8) {
    unrolled<V::kBatch>([&](int k) { unrolled<4>([&](int i) { batch[k].word[i] ^= blockIdx.y; }); });
  }
}

/// Only the instances with `kShifts` look at `means`, `bias` and the weight's offset.
template <class V, bool kShifts>
__global__ void __launch_bounds__(kLargestNormTeam)
    norm_kernel(NormOperands<> args, NormShape shape, NormOptions options) {
  const NormRun<V> run(shape, blockIdx.x * blockDim.y + threadIdx.y);
  const bool centred = kShifts && args.means, reports = leads_team() && run.count > 0;
  const Row<V> normalised = run.of(args.residual ? args.total : args.x);

  Batch<V> x;
  float mean = 0, squares = 0;
  for_pieces<V>(shape, [&](int first) {
    x = run.of(args.x).load_batch(first);
    // Loads inside the branch would start only once x had arrived.
    const Batch<V> residual = run.of_optional(args.residual).load_batch(first);
    if (args.residual) {
      x = make_batch<V>([&](int k, int i) { return x[k][i] + residual[k][i]; });
      run.of(args.total).store_batch(first, x);
    }
    for_elements<V>([&](int k, int i) { centred ? mean += x[k][i] : squares += x[k][i] * x[k][i]; });
  });
  if (centred) {
    mean = reduce_team(mean, Plus{}) * shape.per_width;
    if (reports) run.cell_of(args.means) = mean;
    for_pieces<V>(shape, [&](int first) {
      revisit(x, normalised, first);
      for_elements<V>([&](int k, int i) {
        if (batch_index(first, k) < run.count) squares += (x[k][i] - mean) * (x[k][i] - mean);
      });
    });
  }
  const float inverse = formulas::inverse_rms(reduce_team(squares, Plus{}) * shape.per_width, options.epsilon);
  if (reports) run.cell_of(args.inverse_rms) = inverse;

  for_pieces<V>(shape, [&](int first) {
    revisit(x, normalised, first);
    const Batch<V> scale = row_of<V>(args.weight, 0, run.count).load_batch(first);
    const Batch<V> shift = row_of<V>(args.bias, 0, run.count).only_if(kShifts && args.bias).load_batch(first);
    run.of(args.out).store_batch(
        first, make_batch<V>([&](int k, int i) {
          const float scaled =
              formulas::rms_norm(x[k][i] - mean, kShifts ? scale[k][i] + options.weight_offset : scale[k][i], inverse);
          return kShifts ? scaled + shift[k][i] : scaled;
        }));
  });
}

/// Each team takes many runs, and sums their terms of the weight's gradient in registers. A block adds its teams' sums
/// into its own row of `shares`: at the end, or after every piece if a run has several.
template <class V, bool kCentred>
__global__ void __launch_bounds__(kLargestNormTeam, 1)
    norm_backward_kernel(NormBackwardOperands<> args, NormShape shape, View shares, float offset) {
  const bool one_piece = kStaysInRegisters<V> || shape.vectors <= piece_size<V>();
  Batch<typename V::Floats> share{};
  const auto store_share = [&](int piece) {
    if (!shares) return;
    unrolled<V::kBatch>([&](int k) { store_sum_of_teams(share[k], shares, blockIdx.x, batch_index(piece, k)); });
    share = {};
  };

#pragma unroll 1
  for (unsigned base = blockIdx.x * blockDim.y; base < shape.runs; base += gridDim.x * blockDim.y) {
    const NormRun<V> run(shape, base + threadIdx.y);
    const Row<V> weights = row_of<V>(args.weight, 0, run.count);
    const Row<V> added = run.of_optional(args.grad_x).only_if(args.grad_x.accumulate);
    const float inverse = run.cell_of(args.inverse_rms), mean = kCentred ? run.cell_of(args.means) : 0.0F;

    Batch<V> grad, x, scale, old;
    float projection = 0, drift = 0;
    for_pieces<V>(shape, [&](int first) {
      grad = run.of(args.grad_out).load_batch(first);
      x = run.of(args.x).load_batch(first);
      scale = weights.load_batch(first);
      if constexpr (kStaysInRegisters<V>) old = added.load_batch(first);
      const auto term = [&](int k, int i) {
        return formulas::rms_norm_grad_weight(grad[k][i], x[k][i] - mean, inverse);
      };
      for_elements<V>([&](int k, int i) {
        projection += term(k, i) * (scale[k][i] + offset);
        if constexpr (kCentred) drift += grad[k][i] * (scale[k][i] + offset);
      });
      share = make_batch<typename V::Floats>([&](int k, int i) { return share[k][i] + term(k, i); });
      if (!one_piece) store_share(first - threadIdx.x);
    });
    if (!one_piece) shares.accumulate = true;
    projection = reduce_team(projection, Plus{}) * shape.per_width;
    if constexpr (kCentred) drift = reduce_team(drift, Plus{}) * shape.per_width;

    for_pieces<V>(shape, [&](int first) {
      revisit(grad, run.of(args.grad_out), first);
      revisit(x, run.of(args.x), first);
      revisit(scale, weights, first);
      revisit(old, added, first);
      forget_floats<V>(grad);
      forget_floats<V>(x);
      forget_floats<V>(scale);
      // Keeping the row's address from the first pass would spill on sm_80. See `forget_floats` for blockIdx.y.
      const NormRun<V> again(shape, (base ^ blockIdx.y) + threadIdx.y);
      again.of_optional(args.grad_x).store_batch(first, make_batch<V>([&](int k, int i) {
                                                   return old[k][i] +
                                                          formulas::rms_norm_grad_x(grad[k][i], x[k][i] - mean,
                                                                                    scale[k][i] + offset, inverse,
                                                                                    projection, drift);
                                                 }));
    });
  }
  if (one_piece) store_share(0);
}

/// Calls body(V{}, shape, grid) with a team for each run of `x`.
template <class Body>
void plan_norm(View x, View weight, bool aligned, Body body) {
  const int width = small_count(weight.cols, "elements in a norm's weight");
  const unsigned runs = small_count(x.size() / width, "rows or heads to normalise");
  const bool fits = width * size_of(x.dtype) <= int64_t{kLargestNormTeam * sizeof(Batch<Vector<float, 4>>)};
  with_vector(x.dtype, aligned && fits, [&]<class V>(V type) {
    const NormShape shape{runs, static_cast<unsigned>(x.cols / width), width / V::kWidth, 1.0F / width};
    body(type, shape, teams_of(least(ceil_div(shape.vectors, V::kBatch), kLargestNormTeam), runs));
  });
}

}  // namespace

void layer_norm(Queue queue, const NormOperands<>& args, NormOptions options) {
  if (args.out.size() == 0) return;
  const bool aligned =
      fills_vectors(args.weight.cols, {args.x, args.residual, args.weight, args.bias, args.total, args.out});
  plan_norm(args.x, args.weight, aligned, [&]<class V>(V /*type*/, const NormShape& shape, const Grid& grid) {
    const bool shifts = args.means || args.bias || options.weight_offset != 0;
    launch(queue, shifts ? norm_kernel<V, true> : norm_kernel<V, false>, grid, args, shape, options);
  });
}

void layer_norm_backward(Queue queue, const NormBackwardOperands<>& args, NormOptions options) {
  if (args.weight.cols == 0) return;
  const bool aligned = fills_vectors(args.weight.cols, {args.grad_out, args.x, args.weight, args.grad_x});
  plan_norm(args.x, args.weight, aligned, [&]<class V>(V /*type*/, const NormShape& shape, Grid grid) {
    const auto kernel = args.means ? norm_backward_kernel<V, true> : norm_backward_kernel<V, false>;
    grid.shared_bytes += grid.threads.x * grid.threads.y * sizeof(typename V::Floats);
    // The blocks last as long as the kernel, so one that had to wait for a place would double its time. A quarter of
    // the places are left for a collective that may be running.
    grid.blocks = least(grid.blocks, ceil_div<int64_t>(3 * resident_blocks(kernel, grid), 4));
    const View shares = args.grad_weight ? queue.scratch(grid.blocks, args.weight.cols) : View{};
    launch(queue, kernel, grid, args, shape, shares, options.weight_offset);
    sum(queue, {.in = shares, .out = args.grad_weight}, {});
  });
}

}  // namespace weft::detail::cuda
