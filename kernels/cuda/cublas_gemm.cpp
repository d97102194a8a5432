// cuBLASLt is column-major, so it sees each row-major matrix transposed. It is therefore asked for
// outᵀ = op(b)ᵀ op(a)ᵀ: our b is its A and our a is its B, each with the flag that we were given for it.

#include "weft/kernels/cuda/cublas_gemm.h"

#include <algorithm>

#include "weft/kernels/cuda/live_rows.h"
#include "weft/runtime/error.h"

namespace weft::detail::cuda {
namespace {

constexpr uint64_t kMostCublasWorkspace = uint64_t{32} << 20;  // What NVIDIA advises for Hopper.

void check_cublas(cublasStatus_t status, const char* doing) {
  if (status != CUBLAS_STATUS_SUCCESS) fail("cuBLASLt failed while {}: {}.", doing, cublasLtGetStatusString(status));
}

template <class Value>
void set(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t attribute, Value value) {
  check_cublas(cublasLtMatmulDescSetAttribute(operation, attribute, static_cast<const void*>(&value), sizeof(Value)),
               "describing a product");
}

template <class Value>
void set(cublasLtMatmulPreference_t preference, cublasLtMatmulPreferenceAttributes_t attribute, Value value) {
  check_cublas(cublasLtMatmulPreferenceSetAttribute(preference, attribute, &value, sizeof(Value)),
               "setting a preference");
}

/// Of every row, in bytes, up to the 256 that the heuristic would otherwise take for granted.
uint32_t alignment_of(const View& view) {
  const uint64_t bits = reinterpret_cast<uintptr_t>(view.data) | view.stride * size_of(view.dtype) | 256U;
  return bits & -bits;
}

cudaDataType cublas_type(DType dtype) {
  switch (dtype) {
    case DType::f32: return CUDA_R_32F;
    case DType::bf16: return CUDA_R_16BF;
    case DType::i32: return CUDA_R_32I;
  }
  __builtin_unreachable();
}

cublasOperation_t operation_for(bool transpose) { return transpose ? CUBLAS_OP_T : CUBLAS_OP_N; }

/// Returns whether the library knows how, both as we were compiled and as it was loaded.
bool scale_each_line([[maybe_unused]] cublasLtMatmulDesc_t operation) {
#if CUBLAS_VERSION >= 120900
  const int32_t mode = CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F;
  return std::ranges::all_of(
      std::array{CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_DESC_B_SCALE_MODE}, [&](auto attribute) {
        return cublasLtMatmulDescSetAttribute(operation, attribute, &mode, sizeof mode) == CUBLAS_STATUS_SUCCESS;
      });
#else
  return false;
#endif
}

constexpr GemmOptions kFp8Layout{.transpose_b = true, .quantized = true};

}  // namespace

CublasGemm::CublasGemm() {
  cublasLtHandle_t handle = nullptr;
  check_cublas(cublasLtCreate(&handle), "starting");
  handle_.reset(handle);
}

CublasGemm::Layout CublasGemm::layout_of(const View& view, bool fp8) {
  const int64_t in_element = fp8 ? 2 : 1;
  cublasLtMatrixLayout_t layout = nullptr;
  check_cublas(cublasLtMatrixLayoutCreate(&layout, fp8 ? CUDA_R_8F_E4M3 : cublas_type(view.dtype),
                                          in_element * view.cols, view.rows, in_element * view.stride),
               "describing a matrix");
  return Layout(layout);
}

void CublasGemm::set_scales(const Plan& plan, Scales scales) {
  set(plan.operation.get(), CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, scales.b);
  set(plan.operation.get(), CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, scales.a);
}

CublasGemm::Plan CublasGemm::make_plan(const GemmOperands<>& args, const View& addend, GemmOptions options,
                                       Scales scales) const {
  const View &a = args.a, &b = args.b, &bias = args.bias, &out = args.out;
  if (bias && bias.dtype != out.dtype) return {.refusal = "its bias must have the type of the result"};
  for (const View& view : {a, b, addend, out}) {
    if (view.stride < view.cols || std::max(view.rows, view.stride) > INT32_MAX) {
      return {.refusal = "its rows must not overlap, and their number and stride must fit in 31 bits"};
    }
  }

  cublasLtMatmulDesc_t operation = nullptr;
  // CUBLAS_COMPUTE_32F keeps f32 operands away from TF32.
  check_cublas(cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F), "describing a product");
  Plan plan;
  plan.operation.reset(operation);
  plan.a = layout_of(a, options.quantized);
  plan.b = layout_of(b, options.quantized);
  plan.addend = layout_of(addend);
  plan.out = layout_of(out);
  set(operation, CUBLASLT_MATMUL_DESC_TRANSA, operation_for(options.transpose_b));
  set(operation, CUBLASLT_MATMUL_DESC_TRANSB, operation_for(options.transpose_a));
  if (bias) {
    set(operation, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias.data);
  }
  if (options.quantized) {
    if (!scale_each_line(operation)) return {.refusal = "a scale for each row needs cuBLAS 12.9"};
    set_scales(plan, scales);
  }

  cublasLtMatmulPreference_t preference = nullptr;
  check_cublas(cublasLtMatmulPreferenceCreate(&preference), "setting a preference");
  const Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> owner(preference);
  const uint32_t out_alignment = std::min(alignment_of(out), alignment_of(bias));
  set(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kMostCublasWorkspace);
  set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(b));
  set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(a));
  set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, std::min(alignment_of(addend), out_alignment));
  set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, out_alignment);
  if (out.dtype != DType::f32) {
    // The other ways to split a sum keep its parts in the type of the result.
    set(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  }

  int found = 0;
  const cublasStatus_t status =
      cublasLtMatmulAlgoGetHeuristic(handle_.get(), operation, plan.b.get(), plan.a.get(), plan.addend.get(),
                                     plan.out.get(), preference, 1, &plan.choice, &found);
  if (status != CUBLAS_STATUS_SUCCESS) {
    plan.refusal = fmt::format("it offers no algorithm ({})", cublasLtGetStatusString(status));
  } else if (found == 0) {
    plan.refusal = "it offers no algorithm";
  }
  return plan;
}

const CublasGemm::Plan& CublasGemm::plan_for(GemmOperands<> args, View addend, GemmOptions options, Scales scales) {
  args.bias.stride = 0;
  for (View* view : {&args.a, &args.b, &addend, &args.out}) {
    if (view->rows == 1) view->stride = view->cols;
  }
  const auto part = [](const View& view) {
    return Key::value_type{view.rows, view.cols, view.stride, static_cast<int64_t>(view.dtype), alignment_of(view)};
  };
  const Key key{part(args.a), part(args.b),   part(args.bias),
                part(addend), part(args.out), {options.transpose_a, options.transpose_b, options.quantized}};
  const auto known = plans_.find(key);
  return (known != plans_.end() ? known : plans_.emplace(key, make_plan(args, addend, options, scales)).first)->second;
}

std::string CublasGemm::refusal(const GemmOperands<>& args, const View& residual, GemmOptions options) {
  return plan_for(args, residual ? residual : args.out, options).refusal;
}

void CublasGemm::run(Queue queue, const GemmOperands<>& args, const View& residual, GemmOptions options) {
  const RowSwitch sizes(args, options);
  if (sizes.cases() > 0 && queue.capturing()) {
    return sizes.capture(queue, [&](Queue inside, int64_t rows) {
      const GemmOperands<> part = first_rows_of(args, options, rows);
      multiply(inside, refusal(part, {}, options).empty() ? part : args, {}, options);
    });
  }
  // A capture can't allocate, so the plain run before it makes room for every size.
  for (int index = 0; index < sizes.cases(); ++index) {
    const GemmOperands<> part = first_rows_of(args, options, sizes.rows(index));
    Queue(queue).scratch(plan_for(part, part.out, options).choice.workspaceSize);
  }
  multiply(queue, args, residual, options);
}

std::string CublasGemm::refusal(const Fp8Product& product) {
  return plan_for(product.args, product.args.out, kFp8Layout, {product.a_scales, product.b_scales}).refusal;
}

void CublasGemm::run(Queue queue, const Fp8Product& product) {
  multiply(queue, product.args, {}, kFp8Layout, {product.a_scales, product.b_scales});
}

void CublasGemm::multiply(Queue queue, const GemmOperands<>& args, const View& residual, GemmOptions options,
                          Scales scales) {
  const View& addend = residual ? residual : args.out;
  const Plan& plan = plan_for(args, addend, options, scales);
  if (options.quantized) set_scales(plan, scales);
  if (args.bias) set(plan.operation.get(), CUBLASLT_MATMUL_DESC_BIAS_POINTER, args.bias.data);
  const float alpha = 1;
  const float beta = residual || args.out.accumulate ? 1 : 0;
  const size_t workspace_bytes = plan.choice.workspaceSize;
  check_cublas(cublasLtMatmul(handle_.get(), plan.operation.get(), &alpha, args.b.data, plan.b.get(), args.a.data,
                              plan.a.get(), &beta, addend.data, plan.addend.get(), args.out.data, plan.out.get(),
                              &plan.choice.algo, queue.scratch(workspace_bytes), workspace_bytes, queue),
               "multiplying");
}

}  // namespace weft::detail::cuda
