#include <functional>

#include "weft/kernels/cpu/cpu_kernels.h"
#include "weft/kernels/cpu/simd.h"
#include "weft/kernels/indexing.h"

namespace weft::detail::cpu {
namespace {

/// The best candidates so far, as a heap whose first is the worst of them.
class BestCandidates {
 public:
  BestCandidates(int64_t* memory, int64_t count) : heap_(memory), count_(count) {
    std::fill_n(heap_, count_, formulas::Candidate::kNone);
  }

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

  /// Ends the search. The best comes first.
  const int64_t* sorted() {
    std::sort(heap_, heap_ + count_, std::greater{});
    return heap_;
  }

 private:
  int64_t* heap_;
  int64_t count_;
};

/// Offers part of a row. Most blocks of it have nothing better than the worst so far, which a vector pass finds out.
template <class T>
void offer_elements(const TopkOperands<>& args, TopkOptions options, int64_t row, Range cols, BestCandidates& best) {
  using formulas::Candidate;
  const T* const values = args.in.row<T>(row);
  const int32_t* const labels = args.labels ? args.labels.row<int32_t>(row) : nullptr;
  const int32_t flip = options.largest ? 0 : -1;
  const auto key_at = [=](int64_t col) { return formulas::key_of(values[col]) ^ flip; };
  const auto top_of = [&](Range block) {
    int32_t top = INT32_MIN;
    for (int64_t col = block.begin; col < block.end; ++col) top = std::max(top, key_at(col));
    return top;
  };
  const auto may_win = [&](Range block, int32_t top) {
    return Candidate::of(top, labels != nullptr ? 0 : options.first + block.begin) > best.worst();
  };
  constexpr int64_t kBlock = 32;
  const bool only_one = args.indices.cols == 1;
  for_pieces(cols, only_one ? kRun : cols.size(), [&](Range run) {
    // When one element is wanted, only those that equal the top of their run need a closer look.
    const int32_t floor = only_one ? top_of(run) : INT32_MIN;
    if (only_one && !may_win(run, floor)) return;
    for_pieces(run, kBlock, [&](Range block) {
      const int32_t top = top_of(block);
      if (top < floor || !may_win(block, top)) return;
      for (int64_t col = block.begin; col < block.end; ++col) {
        const int32_t key = key_at(col);
        if (key >= floor) best.offer(Candidate::of(key, labels != nullptr ? labels[col] : options.first + col));
      }
    });
  });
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
    workers_.run(tasks, lay_out, [&](int64_t task, int64_t* memory) {
      const Range part = part_of(rows * pieces, task, tasks);
      for (int64_t item = part.begin; item < part.end; ++item) {
        BestCandidates best(memory, k);
        const Range cols = part_of(args.in.cols, item % pieces, pieces);
        vectorized([&] { offer_elements<T>(args, options, item / pieces, cols, best); });
        const int64_t* const sorted = best.sorted();
        for (int64_t place = 0; place < k; ++place) formulas::store_candidate(round, item, place, sorted[place]);
      }
    });
  });
  if (pieces == 1) return;
  const auto as_row = [](const View& view) { return View{view.data, 1, view.size(), view.size(), view.dtype}; };
  topk({.in = as_row(round.keys), .labels = as_row(round.indices), .keys = args.keys, .indices = args.indices}, {});
}

}  // namespace weft::detail::cpu
