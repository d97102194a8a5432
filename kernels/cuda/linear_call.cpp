#include "weft/kernels/cuda/linear_call.h"

#include <cmath>

#include "weft/kernels/cuda/hopper/hopper.h"
#include "weft/kernels/cuda/launchers.h"
#include "weft/runtime/error.h"

namespace weft::detail::cuda {
namespace {

const char* kernel_name(FusedGemm::Epilogue epilogue) {
  switch (epilogue) {
    case FusedGemm::Epilogue::none: return "gemm";
    case FusedGemm::Epilogue::add: return "linear_add";
    case FusedGemm::Epilogue::swiglu: return "linear_swiglu";
    case FusedGemm::Epilogue::swiglu_backward: return "linear_swiglu_backward";
  }
  __builtin_unreachable();
}

void map_epilogue(const Queue& queue, const FusedGemm& call) {
  if (call.epilogue != FusedGemm::Epilogue::none) map(queue, call.formula(), call.map_operands());
}

class LinearCall final : public Call {
 public:
  LinearCall(CublasGemm* cublas, LinearKernels wanted, const FusedGemm& call)
      : cublas_(cublas), wanted_(wanted), call_(call) {}

  std::string describe() const override {
    const GemmOperands<>& args = call_.args;
    std::string text = fmt::format("{}(a {}{}, b {}{}", kernel_name(call_.epilogue), cuda::describe(args.a),
                                   call_.options.transpose_a ? " transposed" : "", cuda::describe(args.b),
                                   call_.options.transpose_b ? " transposed" : "");
    if (args.bias) text += ", bias " + cuda::describe(args.bias);
    text += ", out " + cuda::describe(args.out);
    for (const View& view : call_.map_operands()) {
      if (view.data != args.out.data) text += ", " + cuda::describe(view);
    }
    return text + ")";
  }

  std::vector<Source> candidates(Queue /*queue*/, bool checked) const override {
    if (call_.args.a.size() == 0) return {};
    const bool suits = hopper::suits(call_);
    if (wanted_ == LinearKernels::custom) return suits ? std::vector{Source::hopper} : std::vector<Source>{};
    if (wanted_ == LinearKernels::cublas || !suits || !checked) return {Source::cublas};
    // Ours should win where it saves a pass over gate and up, unless it leaves some of the GPU idle.
    const bool saves_a_pass = call_.epilogue != FusedGemm::Epilogue::none && !residual();
    if (saves_a_pass && hopper::fills_gpu(call_)) return {Source::hopper, Source::cublas};
    return {Source::cublas, Source::hopper};
  }

  std::string refusal(Queue /*queue*/, Source source) const override {
    return source == Source::hopper ? hopper::refusal(call_) : cublas_->refusal(call_.args, residual(), call_.options);
  }

  void launch(Queue queue, Source source, int* stalled) const override {
    if (source == Source::hopper) return hopper::run(queue, call_, stalled);
    if (source == Source::cublas) {
      cublas_->run(queue, call_.args, residual(), call_.options);
      if (residual()) return;
    } else {
      gemm(queue, call_.args, call_.options);
    }
    map_epilogue(queue, call_);
  }

  std::unique_ptr<Call> stage(Queue queue, Trial& trial) const override {
    if (call_.args.a.size() == 0) return nullptr;
    FusedGemm call = call_;
    GemmOperands<>& args = call.args;
    args.live_rows = {};
    std::vector views{&args.a, &args.b, &args.bias, &args.out};
    for (View& view : call.operands) views.push_back(&view);
    trial.relocate(views);

    // Each element of the product then has a deviation of 1.
    const int64_t depth = call.options.transpose_a ? args.a.rows : args.a.cols;
    trial.randomize(args.b, 1 / std::sqrt(static_cast<float>(depth)));
    for (const View& view : {args.a, args.bias}) trial.randomize(view);
    for (const View& view : call.map_operands()) trial.randomize(view);
    trial.reset(args.out);

    const RowSample rows = RowSample::spread_over(args.out.rows);
    gemm_on_rows(queue, args, call.options, rows);
    FusedGemm sampled = call;
    for (View& view : sampled.operands) view = view ? rows.of(view) : view;
    map_epilogue(queue, sampled);

    const auto expect = [&](const char* name, const View& view) {
      trial.expect(name, view, rows.of(view), trial.copy_as_f32(rows.of(view)),
                   Trial::for_product(args.out.dtype, depth));
    };
    expect("the result", args.out);
    // Every other output of an epilogue takes the product's place.
    if (call.epilogue != FusedGemm::Epilogue::none && !residual())
      expect("SwiGLU's result", call.map_operands().back());
    return std::make_unique<LinearCall>(cublas_, wanted_, call);
  }

 private:
  View residual() const { return call_.epilogue == FusedGemm::Epilogue::add ? call_.operands[1] : View{}; }

  CublasGemm* cublas_;
  LinearKernels wanted_;
  FusedGemm call_;
};

}  // namespace

void run_linear(Selector& selector, Queue queue, CublasGemm* cublas, LinearKernels wanted, const FusedGemm& call) {
  if (call.args.out.size() > 0) selector.run(queue, LinearCall(cublas, wanted, call));
}

}  // namespace weft::detail::cuda
