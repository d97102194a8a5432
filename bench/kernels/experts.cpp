// The kernels of a mixture of experts, on one piece that holds all of a layer's rows.

#include <fmt/format.h>

#include <random>

#include "kernels/cases.h"

namespace weft::bench {
namespace {

constexpr int64_t kTopK = 4;

/// Tokens that each choose at random among the first `used` of the layer's `experts`.
struct Routing {
  int64_t experts;
  int64_t used;

  std::string name() const { return used == experts ? std::to_string(used) : fmt::format("{}of{}", used, experts); }

  /// The operands of the sort, once it has run.
  SortByExpertOperands<> sort(const CaseList& list, Operands& make) const {
    const int64_t tokens = list.sizes.tokens;
    std::vector<int32_t> values(tokens * kTopK);
    std::ranges::generate(values, [this, random = std::mt19937()]() mutable { return random() % used; });
    const SortByExpertOperands<> args{.choices = {make.column(values).data, tokens, kTopK, kTopK, DType::i32},
                                      .offsets = make.matrix(1, experts + 1, DType::i32),
                                      .sources = make.matrix(tokens * kTopK, 1, DType::i32),
                                      .places = make.matrix(tokens, kTopK, DType::i32)};
    list.mesh.kernels().sort_by_expert(args, {0, experts});
    return args;
  }
};

/// A token's experts are together as wide as a dense layer.
int64_t expert_width(const Sizes& sizes) { return sizes.intermediate() / kTopK; }

/// The three products of the experts' gate, as of their up. The weights' gradient accumulates, as it does in training.
void add_grouped_gemms(const CaseList& list, Routing routing) {
  const int64_t rows = list.sizes.tokens * kTopK, in = list.sizes.hidden, out = expert_width(list.sizes);
  for (const std::string_view pass : {"forward", "input_gradient", "weight_gradient"}) {
    list.add(fmt::format("experts_gemm_{}/{}/{}x{}x{}", pass, routing.name(), rows, in, out), [=](Operands& make) {
      const GemmOptions options{.transpose_a = pass == "weight_gradient", .transpose_b = pass == "forward"};
      const View x = make.matrix(rows, in), y = make.matrix(rows, out), offsets = routing.sort(list, make).offsets;
      View stack = make.matrix(routing.experts * out, in, options.transpose_a ? DType::f32 : list.dtype);
      stack.accumulate = options.transpose_a;
      const GroupedGemmOperands<> args = options.transpose_a   ? GroupedGemmOperands<>{y, x, offsets, stack}
                                         : options.transpose_b ? GroupedGemmOperands<>{x, stack, offsets, y}
                                                               : GroupedGemmOperands<>{y, stack, offsets, x};
      return Work{[=](Kernels& kernels) { kernels.grouped_gemm(args, options); },
                  2 * static_cast<double>(rows * in * out)};
    });
  }
}

void add_expert_rows(const CaseList& list, Routing routing) {
  const int64_t tokens = list.sizes.tokens, rows = tokens * kTopK;
  const int64_t hidden = list.sizes.hidden, width = expert_width(list.sizes);
  const ExpertPiece piece{.top_k = kTopK};
  list.add("experts_sort", [=](Operands& make) {
    const SortByExpertOperands<> args = routing.sort(list, make);
    return moving({args.choices, args.sources, args.places},
                  [=](Kernels& kernels) { kernels.sort_by_expert(args, {0, routing.experts}); });
  });
  list.add("experts_dispatch", [=](Operands& make) {
    const SortByExpertOperands<> sorted = routing.sort(list, make);
    const View x = make.matrix(tokens, hidden), out = make.matrix(rows, hidden);
    return moving({x, out},
                  [=](Kernels& kernels) { kernels.dispatch({x, sorted.sources, sorted.offsets, out}, piece); });
  });
  list.add("experts_combine", [=](Operands& make) {
    const View places = routing.sort(list, make).places, in = make.matrix(rows, hidden),
               out = make.matrix(tokens, hidden);
    return moving({in, out}, [=](Kernels& kernels) { kernels.combine({in, places, out}, piece); });
  });
  list.add("experts_swiglu", [=](Operands& make) {
    const SortByExpertOperands<> sorted = routing.sort(list, make);
    const View gate = make.matrix(rows, width), up = make.matrix(rows, width), out = make.matrix(rows, width);
    const View weights = make.positive(tokens, kTopK);
    return moving({gate, up, out}, [=](Kernels& kernels) {
      kernels.expert_swiglu({gate, up, weights, sorted.sources, sorted.offsets, out}, piece);
    });
  });
  list.add("experts_swiglu_backward", [=](Operands& make) {
    const SortByExpertOperands<> sorted = routing.sort(list, make);
    const auto buffer = [&] { return make.matrix(rows, width); };
    const ExpertSwiGluBackwardOperands<> args{.grad_out = buffer(),
                                              .gate = buffer(),
                                              .up = buffer(),
                                              .weights = make.positive(tokens, kTopK),
                                              .sources = sorted.sources,
                                              .offsets = sorted.offsets,
                                              .grad_gate = buffer(),
                                              .grad_up = buffer(),
                                              .grad_weights = make.positive(tokens, kTopK),
                                              .out = buffer()};
    return moving({args.grad_out, args.gate, args.up, args.grad_gate, args.grad_up, args.out},
                  [=](Kernels& kernels) { kernels.expert_swiglu_backward(args, piece); });
  });
}

}  // namespace

void add_expert_cases(const CaseList& list) {
  for (const Routing routing : {Routing{8, 8}, {32, 32}, {128, 128}, {32, 1}}) add_grouped_gemms(list, routing);
  add_expert_rows(list, {128, 128});
}

}  // namespace weft::bench
