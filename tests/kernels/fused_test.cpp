#include <fmt/format.h>

#include <cmath>

#include "tests/kernels/rig.h"

namespace weft::testing {
namespace {

WEFT_DEVICE_SUITE(FusedKernel);

struct LinearShape {
  int64_t tokens, in, out;
};

/// Empty; odd; one of Hopper's boxes; and several tiles each way with every edge ragged, deeper than the pipeline.
constexpr LinearShape kLayers[] = {{0, 8, 8}, {5, 8, 0}, {7, 19, 33}, {64, 64, 64}, {133, 328, 264}};

void for_each_layer(const LaunchOptions& options, const std::function<void(Rig&, LinearShape)>& body) {
  for_each_rig(options, [&](Rig& rig) {
    for (const LinearShape layer : kLayers) {
      if (rig.dtype == DType::f32 && layer.tokens > 64) continue;  // Slow to emulate, and never Hopper's.
      SCOPED_TRACE(fmt::format("{} x {} x {}", layer.tokens, layer.in, layer.out));
      body(rig, layer);
    }
  });
}

/// For a result that was rounded once on the way as well.
double twice_rounded(const Rig& rig) { return rig.dtype == DType::bf16 ? 0x1p-8 : 4e-6; }

/// The matrix of function(i) for each index i of `like`.
Matrix by_element(Matrix like, const std::function<double(size_t)>& function) {
  for (size_t i = 0; i < like.values.size(); ++i) like.values[i] = function(i);
  return like;
}

double logistic(double x) { return 1 / (1 + std::exp(-x)); }

TEST_P(FusedKernel, ALinearLayerAddsItsResidual) {
  for_each_layer(launch_options(), [](Rig& rig, LinearShape layer) {
    const Array x = rig.input(layer.tokens, layer.in), weight = rig.input(layer.out, layer.in, 0.2);
    const Array bias = rig.input(1, layer.out), residual = rig.input(layer.tokens, layer.out);
    const Array out = rig.output(layer.tokens, layer.out);
    rig->linear_add({.x = x, .weight = weight, .bias = bias, .residual = residual, .out = out});
    const Matrix product = reference::product(x.initial(), weight.initial(), {.transpose_b = true});
    EXPECT_TRUE(is_near(out, product + bias.initial() + residual.initial(), twice_rounded(rig)));
  });
}

TEST_P(FusedKernel, GateAndUpAreKeptAndSwiGluSeesThemAsKept) {
  for_each_layer(launch_options(), [](Rig& rig, LinearShape layer) {
    const Array x = rig.input(layer.tokens, layer.in), weights = rig.input(2 * layer.out, layer.in, 0.2);
    const Array biases = rig.input(1, 2 * layer.out);
    const Array gate_up = rig.output(layer.tokens, 2 * layer.out), out = rig.output(layer.tokens, layer.out);
    rig->linear_swiglu({.x = x, .weights = weights, .biases = biases, .gate_up = gate_up, .out = out});
    const Matrix product = reference::product(x.initial(), weights.initial(), {.transpose_b = true});
    EXPECT_TRUE(is_near(gate_up, product + biases.initial(), 4e-6));

    const Matrix kept = gate_up.read();
    const Matrix gate = reference::block(kept, 0, 0, layer.tokens, layer.out);
    const Matrix up = reference::block(kept, 0, layer.out, layer.tokens, layer.out);
    EXPECT_TRUE(is_near(
        out, by_element(gate, [&](size_t i) { return gate.values[i] * logistic(gate.values[i]) * up.values[i]; })));
  });
}

TEST_P(FusedKernel, AnInputGradientGoesOnThroughSwiGlu) {
  for_each_layer(launch_options(), [](Rig& rig, LinearShape layer) {
    const Array grad_out = rig.input(layer.tokens, layer.in), weight = rig.input(layer.in, layer.out);
    const Array gate = rig.input(layer.tokens, layer.out, 3), up = rig.input(layer.tokens, layer.out);
    const Array grad_gate = rig.output(layer.tokens, layer.out), grad_up = rig.output(layer.tokens, layer.out);
    rig->linear_swiglu_backward(
        {.grad_out = grad_out, .weight = weight, .gate = gate, .up = up, .grad_gate = grad_gate, .grad_up = grad_up});

    const Matrix grad = reference::product(grad_out.initial(), weight.initial(), {});
    const auto &g = gate.initial().values, &u = up.initial().values;
    const auto of_gate = [&](size_t i) {
      return grad.values[i] * u[i] * logistic(g[i]) * (1 + g[i] * logistic(-g[i]));
    };
    const auto of_up = [&](size_t i) { return grad.values[i] * g[i] * logistic(g[i]); };
    EXPECT_TRUE(is_near(grad_gate, by_element(grad, of_gate), twice_rounded(rig)));
    EXPECT_TRUE(is_near(grad_up, by_element(grad, of_up), twice_rounded(rig)));
  });
}

}  // namespace
}  // namespace weft::testing
