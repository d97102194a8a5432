// oneDNN's int8 GEMM on one thread, to compare with the cases "quantized_gemm". It starts from codes, so a model would
// have to round its operands in passes of their own. The cases that end in "rounding" include those.

#include <omp.h>

#include <dnnl.hpp>

#include "kernels/cases.h"

namespace weft::bench {
namespace {

Work onednn_product(Operands& make, ProductSize size, GemmOptions options) {
  using Type = dnnl::memory::data_type;
  using Order = dnnl::memory::format_tag;
  const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  const auto matrix = [&](int64_t rows, int64_t cols, Type type, bool transposed) {
    return dnnl::memory({{rows, cols}, type, transposed ? Order::ba : Order::ab}, engine,
                        make.matrix(rows, cols, DType::f32).data);
  };
  // Whatever rounds the left operand could transpose it too, so oneDNN gets the order that it prefers.
  const dnnl::memory a = matrix(size.rows, size.depth, Type::u8, false);
  const dnnl::memory b = matrix(size.depth, size.cols, Type::s8, options.transpose_b);
  const dnnl::memory out = matrix(size.rows, size.cols, Type::f32, false);
  omp_set_num_threads(1);
#if DNNL_VERSION_MAJOR >= 3
  const dnnl::matmul product({engine, a.get_desc(), b.get_desc(), out.get_desc()});
#else
  const dnnl::matmul product({{a.get_desc(), b.get_desc(), out.get_desc()}, engine});
#endif
  const auto call = [engine, product, a, b, out](Kernels& /*kernels*/) {
    product.execute(dnnl::stream(engine), {{DNNL_ARG_SRC, a}, {DNNL_ARG_WEIGHTS, b}, {DNNL_ARG_DST, out}});
  };
  return {.call = call, .flops = 2 * static_cast<double>(size.rows * size.cols * size.depth)};
}

}  // namespace

void add_onednn_int8_cases(const CaseList& list, const std::string& name, ProductSize size, GemmOptions options) {
  list.add(name, [=](Operands& make) { return onednn_product(make, size, options); });
  list.add(name + "/rounding", [=](Operands& make) {
    const auto operand = [&](int64_t lines) {
      return UnaryOperands<>{.in = make.matrix(lines, size.depth),
                             .out = make.matrix(lines, quantized_cols(size.depth))};
    };
    const UnaryOperands<> a = operand(size.rows), b = operand(size.cols);
    const Work product = onednn_product(make, size, options);
    const auto call = [a, b, product](Kernels& kernels) {
      kernels.quantize(a);
      kernels.quantize(b);
      product.call(kernels);
    };
    return Work{.call = call, .flops = product.flops};
  });
}

}  // namespace weft::bench
