// The matrix products of linear layers, alone and fused with what follows them.

#include <fmt/format.h>

#include "kernels/cases.h"
#include "weft/dtensor/emit.h"
#include "weft/dtensor/ops.h"
#include "weft/runtime/error.h"
#include "weft/runtime/executable.h"

namespace weft::bench {
namespace {

constexpr int64_t kAdapterRank = 16;

/// The three products of y = x wᵀ. In 8 bits, their time includes the rounding of both operands.
void add_linear(const CaseList& list, int64_t tokens, int64_t in, int64_t out, bool quantized = false) {
  for (const std::string_view pass : {"forward", "input_gradient", "weight_gradient"}) {
    // `weft plan` takes a machine's rate from the cases that begin with "gemm_", so an adapter's are named apart.
    const char* prefix = quantized ? "quantized_" : std::min(in, out) == kAdapterRank ? "thin_" : "";
    const std::string name = fmt::format("gemm_{}/{}x{}x{}", pass, tokens, in, out);
    const GemmOptions options{
        .transpose_a = pass == "weight_gradient", .transpose_b = pass == "forward", .quantized = quantized};
    const ProductSize size = options.transpose_b   ? ProductSize{tokens, out, in}
                             : options.transpose_a ? ProductSize{out, in, tokens}
                                                   : ProductSize{tokens, in, out};
    list.add(prefix + name, [=](Operands& make) {
      const View x = make.matrix(tokens, in), w = make.matrix(out, in), y = make.matrix(tokens, out);
      const View result = options.transpose_a ? make.positive(out, in) : make.matrix(size.rows, size.cols);
      const View a = options.transpose_b ? x : y, b = options.transpose_a ? x : w;
      const View rounded = quantized && !options.transpose_a ? make.matrix(out, quantized_cols(in)) : View{};
      const auto call = [=](Kernels& kernels) {
        if (rounded) kernels.quantize({.in = b, .out = rounded});
        kernels.gemm({.a = a, .b = rounded ? rounded : b, .out = result}, options);
      };
      return Work{.call = call, .flops = 2 * static_cast<double>(tokens * in * out)};
    });
#ifdef WEFT_ONEDNN
    if (quantized && list.mesh.device().kind() == DeviceKind::cpu)
      add_onednn_int8_cases(list, "onednn_int8_" + name, size, options);
#endif
  }
}

bool can_quantize(const CaseList& list) try {
  list.mesh.kernels().check_can_quantize();
  return list.dtype == DType::bf16;
} catch (const Error&) {
  return false;
}

void add_gemms(const CaseList& list) {
  const auto [tokens, hidden, vocabulary] = list.sizes;
  for (const bool quantized : {false, true}) {
    if (quantized && !can_quantize(list)) continue;
    add_linear(list, tokens, hidden, 2 * hidden, quantized);
    add_linear(list, tokens, hidden, 2 * list.sizes.intermediate(), quantized);
    add_linear(list, tokens, list.sizes.intermediate(), hidden, quantized);
  }
  add_linear(list, ceil_div<int64_t>(tokens, 4), hidden, vocabulary);
  add_linear(list, tokens, list.sizes.intermediate(), kAdapterRank);
  add_linear(list, tokens, kAdapterRank, list.sizes.intermediate());
}

/// Each is one kernel with --linear custom on Hopper, and two otherwise.
void add_fused(const CaseList& list) {
  const int64_t tokens = list.sizes.tokens, hidden = list.sizes.hidden, wide = list.sizes.intermediate();
  const auto flops = 2 * static_cast<double>(tokens * hidden * wide);
  list.add("fused_linear_swiglu", [=](Operands& make) {
    const View x = make.matrix(tokens, hidden), weights = make.matrix(2 * wide, hidden);
    const View gate_up = make.matrix(tokens, 2 * wide), out = make.matrix(tokens, wide);
    return Work{
        [=](Kernels& kernels) { kernels.linear_swiglu({.x = x, .weights = weights, .gate_up = gate_up, .out = out}); },
        2 * flops};
  });
  list.add("fused_linear_swiglu_backward", [=](Operands& make) {
    const View grad = make.matrix(tokens, hidden), weight = make.matrix(hidden, wide);
    const View gate = make.matrix(tokens, wide), up = make.matrix(tokens, wide);
    const View grad_gate = make.matrix(tokens, wide), grad_up = make.matrix(tokens, wide);
    return Work{
        [=](Kernels& kernels) {
          kernels.linear_swiglu_backward(
              {.grad_out = grad, .weight = weight, .gate = gate, .up = up, .grad_gate = grad_gate, .grad_up = grad_up});
        },
        flops};
  });
  list.add("fused_linear_add", [=](Operands& make) {
    const View x = make.matrix(tokens, wide), weight = make.matrix(hidden, wide);
    const View residual = make.matrix(tokens, hidden), out = make.matrix(tokens, hidden);
    return Work{
        [=](Kernels& kernels) { kernels.linear_add({.x = x, .weight = weight, .residual = residual, .out = out}); },
        flops};
  });
}

/// The fused head, forward and backward, as a replayed program. Its FLOPs are those of the labelled tokens.
void add_head(const CaseList& list, int percent_labelled) {
  list.add(fmt::format("head/labelled{}", percent_labelled), [=, mesh = list.mesh, sizes = list.sizes](Operands& make) {
    const auto tensor = [&](const View& values) {
      const Tensor local = Tensor::zeros(mesh.device(), {values.rows, values.cols}, values.dtype);
      mesh.kernels().map(formulas::Identity{}, std::array{values, local.view()});
      return DTensor(local, mesh, local.shape(), Layout::replicated(2));
    };
    const DTensor x = tensor(make.matrix(sizes.tokens, sizes.hidden)) / 64;
    const DTensor weight = tensor(make.matrix(sizes.vocabulary, sizes.hidden));
    std::vector<int32_t> ids(sizes.tokens, kIgnoredTarget);
    int64_t labelled = 0;
    for (int64_t row = 0; row < sizes.tokens; ++row) {
      if (row * 37 % 100 < percent_labelled) ids[row] = static_cast<int32_t>(labelled++ % sizes.vocabulary);
    }
    const DTensor targets(Tensor::from_values(mesh.device(), {sizes.tokens}, ids), mesh, {sizes.tokens},
                          Layout::replicated(1));
    const auto step = [&] {
      const std::array leaves{x.detach(true), weight.detach(true)};
      linear_cross_entropy(leaves[0], leaves[1], targets).sum.backward();
      // A gradient that nothing reads would be dropped as dead code.
      for (const DTensor& leaf : leaves) {
        const Tensor row = leaf.grad().to_local().slice({0, 1});
        emit_copy(mesh, row, write_to(Tensor::zeros(mesh.device(), row.shape(), row.dtype())));
      }
    };
    const auto program = std::make_shared<detail::Executable>(mesh.device(), mesh.device().recorder().record(step));
    program->run();
    return Work{[program](Kernels& /*kernels*/) { program->run(); },
                6 * static_cast<double>(labelled * sizes.hidden * sizes.vocabulary)};
  });
}

}  // namespace

void add_product_cases(const CaseList& list) {
  add_gemms(list);
  add_fused(list);
  for (const int percent : {100, 30}) add_head(list, percent);
}

}  // namespace weft::bench
