#include "weft/kernels/cuda/fp8_call.h"

#include <cmath>

#include "weft/kernels/cuda/grouped_call.h"
#include "weft/runtime/error.h"

namespace weft::detail::cuda {
namespace {

class Fp8Call final : public Call {
 public:
  Fp8Call(CublasGemm* cublas, const GemmOperands<>& args, const View& offsets, GemmOptions options)
      : cublas_(cublas), args_(args), offsets_(offsets), options_(options) {}

  std::string describe() const override {
    return fmt::format("fp8_gemm({}a {}{}, b {}{}{}, out {})", offsets_ ? fmt::format("{} groups, ", groups()) : "",
                       cuda::describe(args_.a), options_.transpose_a ? " transposed" : "", cuda::describe(args_.b),
                       options_.transpose_b ? " transposed" : "",
                       args_.bias ? ", bias " + cuda::describe(args_.bias) : "", cuda::describe(args_.out));
  }

  std::vector<Source> candidates(Queue /*queue*/, bool /*checked*/) const override {
    if (cublas_ == nullptr || offsets_ || args_.a.size() == 0) return {};
    return {Source::cublas_fp8};
  }

  std::string refusal(Queue queue, Source /*source*/) const override {
    return cublas_->refusal(lay_out_fp8(queue, args_, offsets_, options_));
  }

  void launch(Queue queue, Source source, int* /*stalled*/) const override {
    const Fp8Product product = lay_out_fp8(queue, args_, offsets_, options_);
    round_operands(queue, args_, offsets_, product);
    source == Source::cublas_fp8 ? cublas_->run(queue, product) : fp8_gemm(queue, product);
  }

  // The inputs lose nothing by being rounded, so a plain product of them in bf16 is an independent path.
  std::unique_ptr<Call> stage(Queue queue, Trial& trial) const override {
    if (args_.a.size() == 0) return nullptr;
    GemmOperands<> args = args_;
    GemmOptions options = options_;
    options.first_row = 0;
    trial.relocate({&args.a, &args.b, &args.bias, &args.out});
    View b = args.b;
    if (!options.transpose_a) {
      b = trial.allocate(b.rows, options.transpose_b ? args.a.cols : args.out.cols, DType::bf16);
    }

    const std::vector<int32_t> offsets = trial_offsets(groups(), args.a.rows);
    const int64_t depth = options.transpose_a ? args.a.rows - offsets[groups() - 1] : args.a.cols;
    trial.randomize_for_fp8(args.a, 1);
    trial.randomize_for_fp8(b, 1 / std::sqrt(static_cast<float>(depth)));
    if (!options.transpose_a) quantize(queue, {.in = b, .out = args.b});
    trial.randomize(args.bias);
    trial.reset(args.out);
    // Tensor cores keep fewer bits of a sum of FP8 products than f32 has.
    expect_groups(queue, trial, {.a = args.a, .b = b, .out = args.out}, args.bias, offsets, options,
                  {Trial::kBf16Share, 1});
    return std::make_unique<Fp8Call>(cublas_, args, offsets_ ? trial.upload(1, groups() + 1, offsets) : View{},
                                     options);
  }

 private:
  int groups() const { return offsets_ ? static_cast<int>(offsets_.cols - 1) : 1; }

  CublasGemm* cublas_;
  GemmOperands<> args_;
  View offsets_;
  GemmOptions options_;
};

}  // namespace

void check_has_fp8() {
  const int generation = attribute_of_gpu(cudaDevAttrComputeCapabilityMajor);
  check(generation >= 9,
        "fp8 products need a GPU of compute capability 9.0 or later, such as an H100, and this one has {}.x. Train "
        "without --gemm-dtype or set_gemm_dtype.",
        generation);
}

void run_fp8_gemm(Selector& selector, Queue queue, CublasGemm* cublas, const GemmOperands<>& args, const View& offsets,
                  GemmOptions options) {
  check_has_fp8();
  if (args.out.size() > 0 && offsets.cols != 1) selector.run(queue, Fp8Call(cublas, args, offsets, options));
}

}  // namespace weft::detail::cuda
