// The kernels that follow indices along one dimension, and arange.

#include "weft/kernels/indexing.h"

#include <atomic>

#include "weft/kernels/cpu/cpu_kernels.h"
#include "weft/kernels/cpu/runs.h"
#include "weft/kernels/cpu/simd.h"
#include "weft/runtime/error.h"

namespace weft::detail::cpu {
namespace {

/// Remembers an index that a task found out of range, since a task must not throw.
class IndexCheck {
 public:
  explicit IndexCheck(const IndexedDimension& dim) : size_(dim.size) {}

  void note(int32_t index) {
    if (index < 0 || index >= size_) bad_ = index;
  }
  void finish(const char* op) const {
    check(bad_ == kNone, "{}: the index {} is outside a dimension of {}; indices run from 0 to {}.", op, bad_.load(),
          size_, size_ - 1);
  }

 private:
  static constexpr int64_t kNone = INT64_MAX;
  int64_t size_;
  std::atomic<int64_t> bad_ = kNone;
};

/// Calls found(at, place) for each element `at` of the index that names one that this shard holds, which is element
/// `place` of the indexed array, and missing(at) for the others. It covers `picks` and `inner` of one outer block.
template <class Found, class Missing>
void follow_indices(const int32_t* index, const IndexedDimension dim, int64_t block, Range picks, Range inner,
                    const Found& found, const Missing& missing) {
  const auto visit = [&](int64_t at, int64_t start, int64_t step) {
    const uint64_t local = index[at] - dim.first;
    local < static_cast<uint64_t>(dim.held) ? found(at, start + static_cast<int64_t>(local) * step) : missing(at);
  };
  const int64_t first = block * dim.picks, start = block * dim.held * dim.inner;
  if (dim.inner == 1) {
    for (int64_t at = first + picks.begin; at < first + picks.end; ++at) visit(at, start, 1);
    return;
  }
  for (int64_t pick = first + picks.begin; pick < first + picks.end; ++pick) {
    for (int64_t i = inner.begin; i < inner.end; ++i) visit(pick * dim.inner + i, start + i, dim.inner);
  }
}

}  // namespace

void CpuKernels::take_along(const IndexedOperands<>& args, IndexedDimension dim) {
  if (args.index.size() == 0) return;
  IndexCheck checked(dim);
  const int32_t* const index = args.index.row<int32_t>(0);
  formulas::with_element_type(args.in.dtype, [&]<class T>(T /*type*/) {
    workers_.split(args.index.size() / dim.inner, dim.inner, [&](Range part) {
      const auto found = [in = args.in.row<T>(0), out = args.out.row<T>(0)](int64_t at, int64_t place) {
        out[at] = in[place];
      };
      const auto missing = [&](int64_t at) {
        args.out.row<T>(0)[at] = {};
        checked.note(index[at]);
      };
      for (int64_t block = part.begin / dim.picks; block * dim.picks < part.end; ++block) {
        const int64_t first = block * dim.picks;
        const Range picks{std::max<int64_t>(part.begin - first, 0), std::min(part.end - first, dim.picks)};
        follow_indices(index, dim, block, picks, {0, dim.inner}, found, missing);
      }
    });
  });
  checked.finish("gather");
}

void CpuKernels::add_along(const IndexedOperands<>& args, IndexedDimension dim) {
  if (args.index.size() == 0) return;
  IndexCheck checked(dim);
  const int32_t* const index = args.index.row<int32_t>(0);
  // A task owns some strips of the result, and adds to them in the order of the index.
  constexpr int64_t kStrip = 256;
  const int64_t strips = ceil_div(dim.inner, kStrip), blocks = args.index.size() / (dim.picks * dim.inner);
  formulas::with_element_type(args.in.dtype, [&]<class T>(T type) {
    using Sum = decltype(formulas::as_term(type));
    workers_.split(blocks * strips, dim.picks * std::min(dim.inner, kStrip), [&](Range part) {
      const auto found = [in = args.in.row<T>(0), out = args.out.row<Sum>(0)](int64_t at, int64_t place) {
        out[place] += formulas::as_term(in[at]);
      };
      for (int64_t strip = part.begin; strip < part.end; ++strip) {
        const int64_t begin = strip % strips * kStrip;
        follow_indices(index, dim, strip / strips, {0, dim.picks}, {begin, std::min(dim.inner, begin + kStrip)}, found,
                       [&](int64_t at) { checked.note(index[at]); });
      }
    });
  });
  checked.finish("scatter_add");
}

void CpuKernels::arange(const OutputOperands<>& args, ArangeOptions options) {
  const Runs runs(args.out);
  workers_.split(runs.count(), runs.length(), [&](Range part) {
    vectorized([&, step = options.step] {
      RunBuffer buffer;
      runs.for_each(part, [&](int64_t row, Range cols) {
        const double start = options.start + static_cast<double>(row * args.out.cols + cols.begin) * step;
        const auto count = static_cast<int32_t>(cols.size());
        if (args.out.dtype == DType::i32) {
          uint32_t* const to = args.out.row<uint32_t>(row) + cols.begin;
          const uint32_t first = static_cast<int64_t>(start), stride = static_cast<int64_t>(step);
          for (int32_t i = 0; i < count; ++i) to[i] = first + i * stride;
          return;
        }
        float* const to = destination(args.out, row, cols, buffer.values);
        for (int32_t i = 0; i < count; ++i) to[i] = static_cast<float>(start + i * step);
        store(args.out, row, cols, to);
      });
    });
  });
}

}  // namespace weft::detail::cpu
