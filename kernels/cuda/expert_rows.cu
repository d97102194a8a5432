// The kernels of a mixture of experts that work row by row.

#include "weft/kernels/cuda/grids.cuh"
#include "weft/kernels/cuda/launchers.h"
#include "weft/kernels/experts.h"

namespace weft::detail::cuda {
namespace {

/// At most a warp for each row, however long, so that a dead piece starts few blocks.
Grid expert_grid(const View& shape) { return teams_of(least<int64_t>(shape.cols / kPack, kWarp), shape.rows); }

/// The pair in this team's row of a piece of `rows`, or -1 if that row is dead.
template <class Operands>
__device__ int32_t pair_of_team(const Operands& args, ExpertPiece piece, int64_t rows) {
  if (team_index() >= formulas::Groups(args.offsets, piece.first_row, rows).live_rows()) return -1;
  return formulas::element_at<int32_t>(args.sources, static_cast<int32_t>(piece.first_row + team_index()));
}

__global__ void __launch_bounds__(kBlockThreads) dispatch_kernel(DispatchOperands<> args, ExpertPiece piece) {
  const int32_t pair = pair_of_team(args, piece, args.out.rows);
  if (pair < 0) return;
  const int32_t token = pair / static_cast<int32_t>(piece.top_k);
  for_my_packs(args.out.cols, [&](int64_t col) { put(args.out, team_index(), col, fetch(args.x, token, col)); });
}

__global__ void __launch_bounds__(kBlockThreads) combine_kernel(CombineOperands<> args, ExpertPiece piece) {
  const int64_t token = team_index();
  if (token >= args.out.rows) return;
  const int32_t* const places = args.places.row<int32_t>(token);
  const int slots = args.places.cols;
  const auto row_in = [&](int slot) { return formulas::row_in_piece(places[slot], piece.first_row, args.rows.rows); };
  bool has_rows = false, unknown = false;
  for (int slot = 0; slot < slots; ++slot) {
    has_rows |= row_in(slot) >= 0;
    unknown |= places[slot] == formulas::kUnknownExpert;
  }
  if (args.out.accumulate && !has_rows && !unknown) return;
  for_my_packs(args.out.cols, [&](int64_t col) {
    Pack sum = make_pack([&](int) { return unknown ? NAN : 0.0F; });
    for (int slot = 0; slot < slots; ++slot) {
      if (const int64_t row = row_in(slot); row >= 0) sum = sum + load(args.rows, row, col);
    }
    store(args.out, token, col, sum);
  });
}

__global__ void __launch_bounds__(kBlockThreads) expert_swiglu_kernel(ExpertSwiGluOperands<> args, ExpertPiece piece) {
  const int32_t pair = pair_of_team(args, piece, args.out.rows);
  if (pair < 0) return;
  const int64_t row = team_index();
  const float weight = formulas::element_at<float>(args.weights, pair);
  for_my_packs(args.out.cols, [&](int64_t col) {
    // Every load is under way before the first is used.
    const PackBits bits[] = {fetch(args.gate, row, col), fetch(args.up, row, col)};
    const Pack gate = decode(bits[0], args.gate.dtype), up = decode(bits[1], args.up.dtype);
    store(args.out, row, col,
          make_pack([&](int i) { return formulas::weighted_swiglu(gate.value[i], up.value[i], weight); }));
  });
}

__global__ void __launch_bounds__(kBlockThreads)
    expert_swiglu_backward_kernel(ExpertSwiGluBackwardOperands<> args, ExpertPiece piece) {
  // A dead row's team may share a warp with a live one's, so it stays for the sum.
  const int32_t pair = pair_of_team(args, piece, args.gate.rows);
  const int64_t row = team_index();
  const float weight = pair >= 0 ? formulas::element_at<float>(args.weights, pair) : 0.0F;
  float total = 0;
  for_my_packs(pair >= 0 ? args.gate.cols : 0, [&](int64_t col) {
    const PackBits bits[] = {fetch(args.grad_out, row, col), fetch(args.gate, row, col), fetch(args.up, row, col)};
    Pack grad = decode(bits[0], args.grad_out.dtype), gate = decode(bits[1], args.gate.dtype);
    Pack up = decode(bits[2], args.up.dtype);
    total += sum_of(make_pack([&](int i) {
      const formulas::WeightedSwiGluGradients result(grad.value[i], gate.value[i], up.value[i], weight);
      grad.value[i] = result.out;
      gate.value[i] = result.grad_gate;
      up.value[i] = result.grad_up;
      return result.grad_weight;
    }));
    store(args.grad_gate, row, col, gate);
    store(args.grad_up, row, col, up);
    store(args.out, row, col, grad);
  });
  total = reduce_lanes(total, blockDim.x, Plus{});
  if (pair >= 0 && args.grad_weights && leads_team()) formulas::element_at<float>(args.grad_weights, pair) = total;
}

}  // namespace

void dispatch(Queue queue, const DispatchOperands<>& args, ExpertPiece piece) {
  launch(queue, dispatch_kernel, expert_grid(args.out), args, piece);
}

void combine(Queue queue, const CombineOperands<>& args, ExpertPiece piece) {
  launch(queue, combine_kernel, expert_grid(args.out), args, piece);
}

void expert_swiglu(Queue queue, const ExpertSwiGluOperands<>& args, ExpertPiece piece) {
  launch(queue, expert_swiglu_kernel, expert_grid(args.out), args, piece);
}

void expert_swiglu_backward(Queue queue, const ExpertSwiGluBackwardOperands<>& args, ExpertPiece piece) {
  launch(queue, expert_swiglu_backward_kernel, expert_grid(args.gate), args, piece);
}

}  // namespace weft::detail::cuda
