// The kernels that follow indices along one dimension, and arange. Each element of a sum has one owner, which adds its
// terms in the order of the index, so there are no atomics and the bits repeat.

#include "weft/kernels/cuda/launchers.h"
#include "weft/kernels/cuda/pack.cuh"
#include "weft/kernels/indexing.h"

namespace weft::detail::cuda {
namespace {

/// With this many lines, a thread for each fills the GPU.
constexpr int64_t kManyLines = 16384;
/// With fewer, the lines are cut into ranges of targets until there are about this many warps.
constexpr int64_t kAddingWarps = 2048;

__device__ int64_t flat_thread() { return int64_t{blockIdx.x} * kBlockThreads + threadIdx.x; }
Grid flat_grid(int64_t threads) { return {ceil_div<int64_t>(threads, kBlockThreads)}; }

/// What an index out of range leaves in a result.
template <class T>
__device__ T spoilt() {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return to_bfloat16(NAN);
  } else if constexpr (std::is_same_v<T, float>) {
    return NAN;
  } else {
    return static_cast<T>(INT32_MIN);
  }
}

/// The elements of the operands that differ only along the indexed dimension.
struct IndexedLine {
  __device__ IndexedLine(int64_t number, const IndexedDimension& dim)
      : block(number / dim.inner), offset(number % dim.inner), dim(dim) {}

  /// Where the line's elements are in the index, and in the indexed array.
  __device__ int64_t of_pick(int64_t pick) const { return (block * dim.picks + pick) * dim.inner + offset; }
  __device__ int64_t of_target(int64_t local) const { return (block * dim.held + local) * dim.inner + offset; }

  int64_t block;
  int64_t offset;
  const IndexedDimension& dim;
};

__device__ bool is_in_range(int64_t index, int64_t size) { return index >= 0 && index < size; }

template <class T>
__global__ void __launch_bounds__(kBlockThreads) take_along_kernel(IndexedOperands<> args, IndexedDimension dim) {
  const int64_t at = flat_thread();
  if (at >= args.index.size()) return;
  const IndexedLine line(at / (dim.picks * dim.inner) * dim.inner + at % dim.inner, dim);
  const int64_t index = args.index.row<int32_t>(0)[at], local = index - dim.first;
  args.out.row<T>(0)[at] = is_in_range(local, dim.held)   ? args.in.row<T>(0)[line.of_target(local)]
                           : is_in_range(index, dim.size) ? T{}
                                                          : spoilt<T>();
}

template <class T, class Sum>
__global__ void __launch_bounds__(kBlockThreads)
    add_lines_kernel(IndexedOperands<> args, IndexedDimension dim, int64_t lines) {
  if (flat_thread() >= lines) return;
  const IndexedLine line(flat_thread(), dim);
  Sum* const out = args.out.row<Sum>(0);
  bool valid = true;
  for (int64_t pick = 0; pick < dim.picks; ++pick) {
    const int64_t at = line.of_pick(pick), index = args.index.row<int32_t>(0)[at], local = index - dim.first;
    if (is_in_range(local, dim.held)) out[line.of_target(local)] += formulas::as_term(args.in.row<T>(0)[at]);
    valid = valid && is_in_range(index, dim.size);
  }
  if (!valid) out[line.of_target(0)] = spoilt<Sum>();
}

/// A warp owns `width` targets of one line, and reads the line's index 32 at a time. Of the lanes that have one target,
/// the first adds for all.
template <class T, class Sum>
__global__ void __launch_bounds__(kBlockThreads)
    add_ranges_kernel(IndexedOperands<> args, IndexedDimension dim, int64_t lines, int64_t width) {
  const int64_t warp = flat_thread() / kWarp, ranges = ceil_div(dim.held, width);
  if (warp >= lines * ranges) return;
  const IndexedLine line(warp / ranges, dim);
  const int lane = threadIdx.x % kWarp;
  const int64_t begin = warp % ranges * width, count = least(width, dim.held - begin);
  const auto from_lane = [](auto value, int source) {
    return __builtin_bit_cast(decltype(value),
                              __shfl_sync(kWholeWarp, __builtin_bit_cast(float, value), source, kWarp));
  };
  Sum* const out = args.out.row<Sum>(0);
  bool valid = true;
  for (int64_t first = 0; first < dim.picks; first += kWarp) {
    const bool present = first + lane < dim.picks;
    const int64_t at = line.of_pick(first + lane);
    const int32_t index = present ? args.index.row<int32_t>(0)[at] : 0;
    valid = valid && is_in_range(index, dim.size);
    const bool mine = present && is_in_range(index - dim.first - begin, count);
    const Sum term = mine ? formulas::as_term(args.in.row<T>(0)[at]) : Sum{};
    Sum total = mine ? out[line.of_target(index - dim.first)] : Sum{};
    bool leads = mine;
    for (unsigned others = __ballot_sync(kWholeWarp, mine); others != 0; others &= others - 1) {
      const int other = __ffs(others) - 1;
      const bool same = from_lane(index, other) == index;
      const Sum its_term = from_lane(term, other);
      if (same) total += its_term;
      leads = leads && (!same || other >= lane);
    }
    if (leads) out[line.of_target(index - dim.first)] = total;
    __syncwarp();  // Another lane may have this target next.
  }
  if (__ballot_sync(kWholeWarp, !valid) != 0 && lane == 0) out[line.of_target(begin)] = spoilt<Sum>();
}

__global__ void __launch_bounds__(kBlockThreads) arange_kernel(View out, ArangeOptions options) {
  const int64_t at = flat_thread();
  if (at >= out.size()) return;
  const double value = options.start + static_cast<double>(at) * options.step;
  if (out.dtype == DType::i32) {
    out.row<int32_t>(at / out.cols)[at % out.cols] = static_cast<int32_t>(value);
  } else {
    store_one(out, at / out.cols, at % out.cols, static_cast<float>(value));
  }
}

}  // namespace

void take_along(Queue queue, const IndexedOperands<>& args, IndexedDimension dim) {
  formulas::with_element_type(args.in.dtype, [&]<class T>(T /*type*/) {
    launch(queue, take_along_kernel<T>, flat_grid(args.index.size()), args, dim);
  });
}

void add_along(Queue queue, const IndexedOperands<>& args, IndexedDimension dim) {
  if (args.index.size() == 0 || dim.held == 0) return;
  const int64_t lines = args.index.size() / dim.picks;
  formulas::with_element_type(args.in.dtype, [&]<class T>(T /*type*/) {
    using Sum = decltype(formulas::as_term(T{}));
    if (lines >= kManyLines || dim.picks <= kWarp) {
      return launch(queue, add_lines_kernel<T, Sum>, flat_grid(lines), args, dim, lines);
    }
    const int64_t width = ceil_div(dim.held, least(ceil_div(kAddingWarps, lines), dim.picks / kWarp));
    launch(queue, add_ranges_kernel<T, Sum>, flat_grid(lines * ceil_div(dim.held, width) * kWarp), args, dim, lines,
           width);
  });
}

void arange(Queue queue, const OutputOperands<>& args, ArangeOptions options) {
  launch(queue, arange_kernel, flat_grid(args.out.size()), args.out, options);
}

}  // namespace weft::detail::cuda
