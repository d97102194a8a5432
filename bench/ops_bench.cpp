#include <ctime>

#include "mesh_benchmark.h"
#include "weft/dtensor/emit.h"
#include "weft/dtensor/ops.h"
#include "weft/runtime/executable.h"

// The forward pass of single ops on large tensors, replayed as a Trainer replays them. ops_peer.py has the same cases
// in PyTorch, and puts the two side by side.

namespace weft::bench {
namespace {

struct Inputs {
  Inputs(const DeviceMesh& mesh, const Shape& shape, DType dtype) : mesh(mesh), shape(shape) {
    uint64_t stream = 0;
    const auto normal = [&] {
      const Tensor local = Tensor::empty(mesh.device(), shape, DType::f32);
      mesh.kernels().random_normal({local.view()}, {.stream = stream++, .total_cols = shape[1]});
      return DTensor(local, mesh, shape, Layout::replicated(2));
    };
    const auto below = [&](int64_t limit) {
      const DTensor large = abs(normal()) * 1000;
      return cast((large - cast(large, DType::i32)) * limit, DType::i32);
    };
    x = cast(normal(), dtype);
    y = cast(normal(), dtype);
    positive = abs(x) + 0.1;
    mask = normal() > 0;
    other_mask = normal() > 0;
    rows = below(shape[0]);
    cols = below(shape[1]);
  }

  DeviceMesh mesh;
  Shape shape;
  DTensor x, y, positive;
  DTensor mask, other_mask;
  DTensor rows, cols;  ///< Random indices into either dimension.
};

using In = const Inputs&;

struct NamedOp {
  const char* name;
  DTensor (*apply)(In);
};

const NamedOp kFloatOps[] = {{"exp", [](In in) { return exp(in.x); }},
                             {"log", [](In in) { return log(in.positive); }},
                             {"sqrt", [](In in) { return sqrt(in.positive); }},
                             {"rsqrt", [](In in) { return rsqrt(in.positive); }},
                             {"tanh", [](In in) { return tanh(in.x); }},
                             {"sigmoid", [](In in) { return sigmoid(in.x); }},
                             {"silu", [](In in) { return silu(in.x); }},
                             {"logsigmoid", [](In in) { return logsigmoid(in.x); }},
                             {"abs", [](In in) { return abs(in.x); }},
                             {"sign", [](In in) { return sign(in.x); }},
                             {"clamp", [](In in) { return clamp(in.x, -1, 1); }},
                             {"maximum", [](In in) { return maximum(in.x, in.y); }},
                             {"less", [](In in) -> DTensor { return in.x < in.y; }},
                             {"less_than_number", [](In in) -> DTensor { return in.x < 0.5; }},
                             {"where", [](In in) { return where(in.mask, in.x, in.y); }},
                             {"max", [](In in) { return max(in.x); }},
                             {"max_along_last", [](In in) { return max(in.x, -1).values; }},
                             {"argmax_along_last", [](In in) { return argmax(in.x, -1); }},
                             {"argmax_along_first", [](In in) { return argmax(in.x, 0); }},
                             {"topk_8", [](In in) { return topk(in.x, 8).values; }},
                             {"topk_2_of_8", [](In in) { return topk(reshape(in.x, {-1, 8}), 2).values; }},
                             {"gather_along_last", [](In in) { return gather(in.x, 1, in.cols); }},
                             {"gather_along_first", [](In in) { return gather(in.x, 0, in.rows); }},
                             {"scatter_add_along_last", [](In in) { return scatter_add(in.x, 1, in.cols, in.y); }},
                             {"scatter_add_along_first", [](In in) { return scatter_add(in.x, 0, in.rows, in.y); }},
                             {"log_softmax", [](In in) { return log_softmax(in.x); }},
                             {"log_softmax_along_first", [](In in) { return log_softmax(in.x, 0); }},
                             {"full", [](In in) { return full(in.mesh, in.shape, 0.5, in.x.dtype()); }},
                             {"cast_from_i32", [](In in) { return cast(in.cols, in.x.dtype()); }}};

const NamedOp kIntegerOps[] = {{"arange", [](In in) { return arange(in.mesh, product(in.shape)); }},
                               {"add", [](In in) { return in.rows + in.cols; }},
                               {"equal", [](In in) -> DTensor { return in.rows == in.cols; }},
                               {"logical_and", [](In in) -> DTensor { return in.mask & in.other_mask; }},
                               {"sum", [](In in) { return sum(in.mask); }}};

/// The counter is the CPU time of the whole process, which other programs on the machine disturb less.
Measurement measure(In in, const NamedOp& op, int64_t iterations) {
  Device& device = in.mesh.device();
  const Tensor used = Tensor::zeros(device, {}, DType::f32);
  detail::Executable program(device, device.recorder().record([&] {
    // Reading one element keeps the op from being dropped as dead code.
    const Tensor result = op.apply(in).to_local();
    emit_copy(in.mesh, result.reshape({result.size()}).slice({0, 1}), write_to(used));
  }));
  program.run();
  const std::clock_t start = std::clock();
  const double seconds = time_together(in.mesh, [&] {
    for (int64_t i = 0; i < iterations; ++i) program.run();
  });
  const double cpu_seconds = static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
  return {seconds / iterations, {{"cpu_ms", 1e3 * cpu_seconds / iterations}}};
}

std::vector<Case> list_cases(const DeviceMesh& mesh, const Shape& shape) {
  std::vector<Case> cases;
  const auto add = [&](const NamedOp& op, DType dtype, const std::shared_ptr<Inputs>& inputs) {
    cases.push_back({std::string(op.name) + '/' + name_of(dtype),
                     [=](int64_t iterations) { return measure(*inputs, op, iterations); }});
  };
  for (const DType dtype : {DType::f32, DType::bf16}) {
    const auto inputs = std::make_shared<Inputs>(mesh, shape, dtype);
    for (const NamedOp& op : kFloatOps) add(op, dtype, inputs);
    if (dtype != DType::f32) continue;
    for (const NamedOp& op : kIntegerOps) add(op, DType::i32, inputs);
  }
  return cases;
}

}  // namespace
}  // namespace weft::bench

int main(int argc, char** argv) {
  weft::Shape shape{4096, 4096};
  return weft::bench::run_suite(
      argc, argv,
      {.description = "Times single ops on a large matrix.",
       .mesh = "dp=1",
       .options = {{"--rows", &shape[0], "Of the matrix"}, {"--cols", &shape[1], "A multiple of 8"}},
       .cases = [&](const weft::DeviceMesh& mesh) { return weft::bench::list_cases(mesh, shape); }});
}
