#include <bit>
#include <cstring>
#include <functional>
#include <limits>

#include "weft/kernels/cpu/cpu_kernels.h"
#include "weft/kernels/cpu/simd.h"
#include "weft/kernels/indexing.h"

namespace weft::detail::cpu {
namespace {

constexpr int64_t kKeyBlock = 32;

/// One row of the input.
template <class T>
struct Elements {
  Elements(const TopkOperands<>& args, TopkOptions options, int64_t row)
      : values(args.in.row<T>(row)),
        labels(args.labels ? args.labels.row<int32_t>(row) : nullptr),
        first(options.first),
        flip(options.largest ? 0 : -1) {}

  int32_t key(int64_t col) const { return formulas::key_of(values[col]) ^ flip; }
  int64_t candidate(int64_t col) const {
    return formulas::Candidate::of(key(col), labels != nullptr ? labels[col] : first + col);
  }

  const T* values;
  const int32_t* labels;
  int64_t first;
  int32_t flip;
};

/// The best candidates so far, as a heap whose first is the worst of them.
class BestCandidates {
 public:
  BestCandidates(int64_t* heap, int64_t count) : heap_(heap), count_(count) {}

  int64_t count() const { return count_; }
  int64_t worst() const { return heap_[0]; }

  /// Takes `candidate` in place of the worst, if it is better.
  void offer(int64_t candidate) {
    if (candidate <= worst()) return;
    int64_t place = 0;
    for (int64_t child = 1; child < count_; child = 2 * place + 1) {
      child += child + 1 < count_ && heap_[child + 1] < heap_[child];
      if (heap_[child] >= candidate) break;
      heap_[place] = heap_[child];
      place = child;
    }
    heap_[place] = candidate;
  }

 private:
  int64_t* heap_;
  int64_t count_;
};

/// The largest key among `count` values, of which there is at least one.
template <class T>
int32_t largest_key(const T* values, int64_t count) {
  if constexpr (std::is_same_v<T, int32_t>) {
    return std::ranges::max(std::span(values, count));
  } else {
    // The bits of floats of one sign are in the order of their magnitudes. So the winner is the largest positive one,
    // the smallest negative one, or a negative NaN, and each of those takes one instruction to find.
    using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
    using Signed = std::make_signed_t<Bits>;
    Signed positive = std::numeric_limits<Signed>::min();
    Bits lowest = std::numeric_limits<Bits>::max(), highest = 0;
    for (int64_t i = 0; i < count; ++i) {
      Bits bits;
      std::memcpy(&bits, values + i, sizeof bits);
      positive = std::max(positive, static_cast<Signed>(bits));
      lowest = std::min(lowest, bits);
      highest = std::max(highest, bits);
    }
    const auto key = [](auto bits) { return formulas::key_of(std::bit_cast<T>(bits)); };
    return std::max({key(positive), key(lowest), key(highest)});
  }
}

/// Offers part of a row. Most blocks of it have nothing better than the worst so far, which a vector pass finds out.
template <class T>
void offer_elements(const Elements<T>& row, Range cols, BestCandidates& best) {
  const auto top_of = [&](Range block) {
    if (row.flip == 0 && block.size() > kKeyBlock) return largest_key(row.values + block.begin, block.size());
    int32_t top = INT32_MIN;
    for (int64_t col = block.begin; col < block.end; ++col) top = std::max(top, row.key(col));
    return top;
  };
  const auto may_win = [&](Range block, int32_t top) {
    return formulas::Candidate::of(top, row.labels != nullptr ? 0 : row.first + block.begin) > best.worst();
  };
  const bool only_one = best.count() == 1;
  for_pieces(cols, only_one ? std::clamp(cols.size() / 64, kRun, 16 * kRun) : cols.size(), [&](Range run) {
    // When one element is wanted, only those that equal the top of their run need a closer look.
    const int32_t floor = only_one ? top_of(run) : INT32_MIN;
    if (only_one && !may_win(run, floor)) return;
    for_pieces(run, kKeyBlock, [&](Range block) {
      const int32_t top = top_of(block);
      if (top < floor || !may_win(block, top)) return;
      for (int64_t col = block.begin; col < block.end; ++col) {
        if (row.key(col) >= floor) best.offer(row.candidate(col));
      }
    });
  });
}

/// Writes the best k candidates among `cols` to `best`, in order.
template <class T>
void find_best(const Elements<T>& row, Range cols, int64_t k, int64_t* best) {
  std::fill_n(best, k, formulas::Candidate::kNone);
  constexpr int64_t kMostSwaps = 512;
  if (cols.size() > 2 * kKeyBlock || cols.size() * k > kMostSwaps) {
    BestCandidates heap(best, k);
    vectorized([&] { offer_elements(row, cols, heap); });
    return std::sort(best, best + k, std::greater{});
  }
  // In a short row, such as a router's, a heap's branches would cost more than passing each element down the list.
  for (int64_t col = cols.begin; col < cols.end; ++col) {
    int64_t candidate = row.candidate(col);
    for (int64_t place = 0; place < k; ++place) {
      const int64_t change = (best[place] ^ candidate) & -static_cast<int64_t>(candidate > best[place]);
      best[place] ^= change;
      candidate ^= change;
    }
  }
}

}  // namespace

void CpuKernels::topk(const TopkOperands<>& args, TopkOptions options) {
  if (args.indices.size() == 0) return;
  const int64_t k = args.indices.cols, rows = args.indices.rows;
  // One long row is shared out in pieces, whose winners then meet in a second round.
  const int64_t pieces = rows == 1 && !args.labels ? workers_.tasks_for(args.in.cols / (4 * k), args.in.cols) : 1;
  TopkOperands<> round = args;
  if (pieces > 1) {
    View winners = workers_.shared_matrix(2 * pieces, k);
    winners.dtype = DType::i32;
    round.keys = rows_of(winners, {0, pieces});
    round.indices = rows_of(winners, {pieces, 2 * pieces});
  }
  const int64_t tasks = workers_.tasks_for(rows * pieces, args.in.size());
  const auto lay_out = [k](Scratch& scratch) { return scratch.take<int64_t>(k); };
  formulas::with_element_type(args.in.dtype, [&]<class T>(T /*type*/) {
    workers_.run(tasks, lay_out, [&](int64_t task, int64_t* best) {
      const Range part = part_of(rows * pieces, task, tasks);
      for (int64_t item = part.begin; item < part.end; ++item) {
        const Range cols = pieces == 1 ? Range{0, args.in.cols} : part_of(args.in.cols, item, pieces);
        find_best(Elements<T>(args, options, pieces == 1 ? item : 0), cols, k, best);
        for (int64_t place = 0; place < k; ++place) formulas::store_candidate(round, item, place, best[place]);
      }
    });
  });
  if (pieces == 1) return;
  const auto as_row = [](const View& view) { return View{view.data, 1, view.size(), view.size(), view.dtype}; };
  topk({.in = as_row(round.keys), .labels = as_row(round.indices), .keys = args.keys, .indices = args.indices}, {});
}

}  // namespace weft::detail::cpu
