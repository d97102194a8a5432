#include "weft/tp/overlap.h"

#include <algorithm>
#include <unordered_map>

#include "weft/kernels/kernels.h"
#include "weft/mesh/collectives.h"
#include "weft/tp/uses.h"

namespace weft {
namespace {

using Kind = Collective::Kind;
using Phase = Instruction::Phase;
using UseCounts = std::unordered_map<const Allocation*, size_t>;

constexpr int64_t kFewestRowsWorthCutting = 128;

/// The collective behind `instruction`, if it is of `kind`, on one tensor, and not yet overlapped with anything.
const CollectiveCall* lone_collective(const Instruction& instruction, Kind kind) {
  const auto* call = std::any_cast<CollectiveCall>(&instruction.action.detail);
  const bool fits = call && call->collective.kind == kind && call->collective.transfers.size() == 1;
  return fits && instruction.phase == Phase::whole && instruction.context.overlap != Overlap::defer ? call : nullptr;
}

/// Rewrites one collective, whose matrix has a run of rows for each rank, together with its GEMMs.
class Ring {
 public:
  Ring(const Instruction& collective, const CollectiveCall& call, const View& whole, std::span<const Instruction> gemms)
      : collective_(collective), call_(call), gemms_(gemms), size_(call.mesh.size()), rank_(call.mesh.rank()) {
    int64_t begin = 0;
    for (const int64_t count : counts()) {
      if (whole.cols == 0 || count % whole.cols != 0) return;
      pieces_.push_back({begin, begin + count / whole.cols});
      begin = pieces_.back().end;
    }
  }

  bool is_worthwhile(AsyncTp when) const {
    if (gemms_.empty() || std::ssize(pieces_) != size_) return false;
    return when == AsyncTp::always ||
           (call_.mesh.communicator().suits_async_tp() && pieces_[0].size() >= kFewestRowsWorthCutting);
  }

  void gather_then_multiply(Program& out) const {
    const Use &own = collective_.uses[0], &whole = collective_.uses[1];
    std::vector<Instruction> waits;
    for (int step = 1; step < size_; ++step)
      waits.push_back(start_exchange(out, step, own, rows_of(whole, pieces_[behind(step)])));
    const auto copy = [&kernels = call_.mesh.kernels()](std::span<const View> views) {
      kernels.map(formulas::Identity{}, views);
    };
    out.push_back({{"copy", copy}, collective_.context, {own, rows_of(whole, pieces_[rank_])}});
    for (int step = 0; step < size_; ++step) {
      if (step > 0) out.push_back(std::move(waits[step - 1]));
      multiply(out, pieces_[behind(step)]);
    }
  }

  void multiply_then_reduce(Program& out) const {
    const Use &partial = collective_.uses[0], &own = collective_.uses[1];
    // Row r of `terms` is what rank r adds to this rank's piece.
    const int64_t elements = counts()[rank_];
    const DType dtype = own.view.dtype;
    const auto memory =
        std::make_shared<Allocation>(Allocation{static_cast<size_t>(size_ * elements * size_of(dtype))});
    const Use terms{memory, 0, {nullptr, size_, elements, elements, dtype}, Access::write};

    std::vector<Instruction> waits;
    for (int step = 1; step < size_; ++step) {
      const Range piece = pieces_[behind(-step)];
      multiply(out, piece);
      waits.push_back(
          start_exchange(out, step, rows_of(partial, piece), rows_of(terms, {behind(step), behind(step) + 1})));
    }
    const Use own_term = rows_of(terms, {rank_, rank_ + 1});
    multiply(out, pieces_[rank_], &own_term);
    std::ranges::move(waits, std::back_inserter(out));

    const auto sum = [&kernels = call_.mesh.kernels()](std::span<const View> views) {
      kernels.sum({.in = views[0], .out = views[1]}, {});
    };
    const Use total{own.allocation, own.byte_offset, {nullptr, 1, elements, elements, dtype}, Access::write};
    out.push_back({{.name = "sum", .run = sum, .detail = SumOptions{}},
                   collective_.context,
                   {with_access(terms, Access::read), total}});
  }

 private:
  const std::vector<int64_t>& counts() const { return call_.collective.transfers[0].counts; }
  int behind(int steps) const { return (rank_ - steps + size_) % size_; }

  /// Every rank sends to the one `step` ahead of it. Appends the start, and returns the wait.
  Instruction start_exchange(Program& out, int step, const Use& input, const Use& output) const {
    Collective exchange = call_.collective;
    exchange.kind = Kind::all_to_all;
    std::vector<int64_t>& matrix = exchange.transfers[0].counts;
    matrix.assign(counts().size() * counts().size(), 0);
    for (int from = 0; from < size_; ++from) {
      const int to = (from + step) % size_;
      matrix[from * size_ + to] = counts()[call_.collective.kind == Kind::all_gather ? from : to];
    }
    Instruction instruction{
        collective_action(call_.mesh, std::move(exchange)), collective_.context, {input, output}, Phase::start};
    out.push_back(instruction);
    instruction.phase = Phase::wait;
    return instruction;
  }

  /// Appends the GEMMs for some of the rows. With `elsewhere`, their result goes there instead.
  void multiply(Program& out, Range rows, const Use* elsewhere = nullptr) const {
    for (Instruction gemm : gemms_) {
      Use &in = gemm.uses.front(), &result = gemm.uses.back();
      *gemm.action.flops *= static_cast<double>(rows.size()) / static_cast<double>(std::max<int64_t>(in.view.rows, 1));
      in = rows_of(in, rows);
      result = rows_of(result, rows);
      if (elsewhere) {
        result.allocation = elsewhere->allocation;
        result.byte_offset = elsewhere->byte_offset;
      }
      out.push_back(std::move(gemm));
    }
  }

  const Instruction& collective_;
  const CollectiveCall& call_;
  std::span<const Instruction> gemms_;
  int size_, rank_;
  std::vector<Range> pieces_;
};

bool reads_rows_of(const Instruction& instruction, const Use& matrix) {
  return instruction.action.by_rows && same_matrix(instruction.uses.front(), matrix) &&
         std::ranges::count(instruction.uses, matrix.allocation, &Use::allocation) == 1;
}

bool writes_rows_of(const Instruction& instruction, const Use& matrix) {
  return instruction.action.by_rows && same_matrix(instruction.uses.back(), matrix);
}

/// If an all-gather at `at` feeds GEMMs, appends their replacement and returns where the program goes on.
std::optional<size_t> rewrite_gather(const Program& program, size_t at, AsyncTp when, Program& out) {
  const CollectiveCall* call = lone_collective(program[at], Kind::all_gather);
  if (call == nullptr) return std::nullopt;
  const Use& gathered = program[at].uses[1];
  // FSDP's prefetches and waits may stand in between. They touch nothing here, and go first.
  size_t first = at + 1;
  const auto is_unrelated_half = [&](const Instruction& instruction) {
    return instruction.phase != Phase::whole &&
           std::ranges::count(instruction.uses, gathered.allocation, &Use::allocation) == 0;
  };
  while (first < program.size() && is_unrelated_half(program[first])) ++first;
  size_t end = first;
  while (end < program.size() && reads_rows_of(program[end], gathered)) ++end;

  const Ring ring(program[at], *call, gathered.view, std::span(program).subspan(first, end - first));
  if (!ring.is_worthwhile(when)) return std::nullopt;
  // But a last start in this lane stays behind the exchanges, which are needed sooner.
  const Instruction& last = program[first - 1];
  const bool stays_behind = last.phase == Phase::start && last.action.lane == program[at].action.lane;
  out.insert(out.end(), program.begin() + at + 1, program.begin() + first - (stays_behind ? 1 : 0));
  ring.gather_then_multiply(out);
  if (stays_behind) out.push_back(last);
  return end;
}

/// The same for GEMMs from `at` on that make a matrix which only the reduce-scatter after them reads.
std::optional<size_t> rewrite_reduction(const Program& program, size_t at, AsyncTp when, const UseCounts& uses,
                                        Program& out) {
  if (!program[at].action.by_rows) return std::nullopt;
  const Use& partial = program[at].uses.back();
  size_t end = at;
  while (end < program.size() && writes_rows_of(program[end], partial)) ++end;
  const CollectiveCall* call = end < program.size() ? lone_collective(program[end], Kind::reduce_scatter) : nullptr;
  if (call == nullptr || !same_matrix(program[end].uses[0], partial) || !partial.allocation->in_arena() ||
      uses.at(partial.allocation.get()) != end - at + 1) {
    return std::nullopt;
  }
  const Ring ring(program[end], *call, partial.view, std::span(program).subspan(at, end - at));
  if (!ring.is_worthwhile(when)) return std::nullopt;
  ring.multiply_then_reduce(out);
  return end + 1;
}

}  // namespace

void overlap_collectives_with_gemms(Program& program, AsyncTp when) {
  if (when == AsyncTp::never) return;
  UseCounts uses;
  for (const Instruction& instruction : program) {
    for (const Use& use : instruction.uses) ++uses[use.allocation.get()];
  }
  Program out;
  for (size_t at = 0; at < program.size();) {
    std::optional<size_t> next = rewrite_gather(program, at, when, out);
    if (!next) next = rewrite_reduction(program, at, when, uses, out);
    if (!next) out.push_back(std::move(program[at]));
    at = next.value_or(at + 1);
  }
  program = std::move(out);
}

}  // namespace weft
