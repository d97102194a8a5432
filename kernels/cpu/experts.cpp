// The kernels of a mixture of experts, apart from its GEMM.

#include "weft/kernels/experts.h"

#include <cstring>
#include <utility>

#include "weft/kernels/cpu/cpu_kernels.h"
#include "weft/kernels/cpu/simd.h"
#include "weft/runtime/error.h"

namespace weft::detail::cpu {
namespace {

using formulas::element_at;

/// Calls body(row, pair) for each live row of a piece that has the shape of `shape`.
template <class Operands, class Body>
void for_live_rows(Workers& workers, const Operands& args, ExpertPiece piece, const View& shape, const Body& body) {
  const int64_t live = formulas::Groups(args.offsets, piece.first_row, shape.rows).live_rows();
  workers.split(live, shape.cols, [&](Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      body(row, element_at<int32_t>(args.sources, static_cast<int32_t>(piece.first_row + row)));
    }
  });
}

/// Calls body(row) for each row of the piece that belongs to `token`, in the order of its slots.
template <class Body>
void for_rows_of_token(const CombineOperands<>& args, ExpertPiece piece, int64_t token, const Body& body) {
  for (const int32_t place : std::span(args.places.row<int32_t>(token), args.places.cols)) {
    if (const int64_t row = formulas::row_in_piece(place, piece.first_row, args.rows.rows); row >= 0) body(row);
  }
}

void combine_run(const CombineOperands<>& args, ExpertPiece piece, int64_t token, Range cols) {
  RunBuffer sums, buffer;
  bool found = false;
  for_rows_of_token(args, piece, token, [&](int64_t row) {
    const float* const values = load(args.rows, row, cols, buffer.values);
    if (std::exchange(found, true)) {
      for_lanes(cols.size(), [&](int64_t i) { sums.values[i] += values[i]; });
    } else {
      std::copy_n(values, cols.size(), sums.values);
    }
  });
  store(args.out, token, cols, sums.values);
}

/// Returns the run's share of the gradient of the row's weight.
float expert_swiglu_backward_run(const ExpertSwiGluBackwardOperands<>& args, int64_t row, Range cols, float weight) {
  // Each result may take the place of an input, in its view or in its buffer.
  RunBuffer grads, gates, ups, terms;
  const float* const grad = load(args.grad_out, row, cols, grads.values);
  const float* const gate = load(args.gate, row, cols, gates.values);
  const float* const up = load(args.up, row, cols, ups.values);
  float* const grad_gate = destination(args.grad_gate, row, cols, gates.values);
  float* const grad_up = destination(args.grad_up, row, cols, ups.values);
  float* const out = args.out ? destination(args.out, row, cols, grads.values) : grads.values;
  float total = 0;
  vectorized([=, term = terms.values, &total] {
    for_lanes(cols.size(), [=](int64_t i) {
      const formulas::WeightedSwiGluGradients result(grad[i], gate[i], up[i], weight);
      grad_gate[i] = result.grad_gate;
      grad_up[i] = result.grad_up;
      out[i] = result.out;
      term[i] = result.grad_weight;
    });
    total = sum_of(cols.size(), [=](int64_t i) { return term[i]; });
  });
  store(args.grad_gate, row, cols, grad_gate);
  store(args.grad_up, row, cols, grad_up);
  if (args.out) store(args.out, row, cols, out);
  return total;
}

}  // namespace

void CpuKernels::sort_by_expert(const SortByExpertOperands<>& args, ExpertShard shard) {
  const int64_t held = args.offsets.cols - 1;
  int32_t* const offsets = args.offsets.row<int32_t>(0);
  // Calls body(pair, place, counter). Expert g's counter is offsets[g + 1], and it is null for another shard's expert.
  const auto for_pairs = [&](const auto& body) {
    int32_t pair = 0;
    for (int64_t token = 0; token < args.choices.rows; ++token) {
      for (int64_t slot = 0; slot < args.choices.cols; ++slot) {
        const int32_t choice = args.choices.row<int32_t>(token)[slot];
        if (choice >= shard.size) {
          fail("experts: token {} chose expert {}, and the layer has {}; choose from 0 to {}, or -1 for none.", token,
               choice, shard.size, shard.size - 1);
        }
        const int64_t group = choice - shard.first;
        body(pair++, args.places.row<int32_t>(token)[slot], group >= 0 && group < held ? offsets + group + 1 : nullptr);
      }
    }
  };

  // A counter holds its expert's number of rows, then its next free row, and so at last the end of its rows.
  std::fill_n(offsets, held + 1, 0);
  for_pairs([](int32_t /*pair*/, int32_t& /*place*/, int32_t* counter) {
    if (counter != nullptr) ++*counter;
  });
  for (int32_t group = 0, start = 0; group < held; ++group) start += std::exchange(offsets[group + 1], start);
  for_pairs([&](int32_t pair, int32_t& place, int32_t* counter) {
    place = counter != nullptr ? (*counter)++ : formulas::kNoPlace;
    if (counter != nullptr) element_at<int32_t>(args.sources, place) = pair;
  });
}

void CpuKernels::dispatch(const DispatchOperands<>& args, ExpertPiece piece) {
  if (args.out.size() == 0) return;
  for_live_rows(workers_, args, piece, args.out, [&](int64_t row, int32_t pair) {
    std::memcpy(address_of(args.out, row, 0), address_of(args.x, pair / piece.top_k, 0),
                args.out.cols * size_of(args.out.dtype));
  });
}

void CpuKernels::combine(const CombineOperands<>& args, ExpertPiece piece) {
  if (args.out.size() == 0) return;
  const Range all{0, args.out.cols};
  workers_.split(args.out.rows, args.out.cols, [&](Range tokens) {
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      bool has_rows = false;
      for_rows_of_token(args, piece, token, [&](int64_t /*row*/) { has_rows = true; });
      if (has_rows) {
        for_pieces(all, kRun, [&](Range cols) { combine_run(args, piece, token, cols); });
      } else if (!args.out.accumulate) {
        set_to_zero(rows_of(args.out, {token, token + 1}));
      }
    }
  });
}

void CpuKernels::expert_swiglu(const ExpertSwiGluOperands<>& args, ExpertPiece piece) {
  for_live_rows(workers_, args, piece, args.out, [&](int64_t row, int32_t pair) {
    const float weight = element_at<float>(args.weights, pair);
    for_pieces({0, args.out.cols}, kRun, [&](Range cols) {
      RunBuffer gates, ups;
      const float* const gate = load(args.gate, row, cols, gates.values);
      const float* const up = load(args.up, row, cols, ups.values);
      float* const out = destination(args.out, row, cols, gates.values);
      vectorized([=] {
        for_lanes(cols.size(), [=](int64_t i) { out[i] = formulas::weighted_swiglu(gate[i], up[i], weight); });
      });
      store(args.out, row, cols, out);
    });
  });
}

void CpuKernels::expert_swiglu_backward(const ExpertSwiGluBackwardOperands<>& args, ExpertPiece piece) {
  for_live_rows(workers_, args, piece, args.gate, [&](int64_t row, int32_t pair) {
    const float weight = element_at<float>(args.weights, pair);
    float total = 0;
    for_pieces({0, args.gate.cols}, kRun,
               [&](Range cols) { total += expert_swiglu_backward_run(args, row, cols, weight); });
    if (args.grad_weights) element_at<float>(args.grad_weights, pair) = total;
  });
}

}  // namespace weft::detail::cpu
