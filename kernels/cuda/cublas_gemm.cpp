// cuBLASLt is column-major, so it sees each row-major matrix transposed. It is therefore asked for
// outᵀ = op(b)ᵀ op(a)ᵀ: our b is its A and our a is its B, each with the flag that we were given for it.

#include "weft/kernels/cuda/cublas_gemm.h"

#include <algorithm>

#include "weft/runtime/error.h"

namespace weft::cuda {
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

cublasOperation_t operation_for(bool transpose) { return transpose ? CUBLAS_OP_T : CUBLAS_OP_N; }

}  // namespace

CublasGemm::CublasGemm() {
  cublasLtHandle_t handle = nullptr;
  check_cublas(cublasLtCreate(&handle), "starting");
  handle_.reset(handle);
}

CublasGemm::Layout CublasGemm::layout_of(const View& view) {
  cublasLtMatrixLayout_t layout = nullptr;
  check_cublas(cublasLtMatrixLayoutCreate(&layout, view.dtype == DType::bf16 ? CUDA_R_16BF : CUDA_R_32F, view.cols,
                                          view.rows, view.stride),
               "describing a matrix");
  return Layout(layout);
}

CublasGemm::Plan CublasGemm::make_plan(View a, View b, View bias, View out, GemmOptions options) const {
  cublasLtMatmulDesc_t operation = nullptr;
  // CUBLAS_COMPUTE_32F keeps f32 operands away from TF32.
  check_cublas(cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F), "describing a product");
  Plan plan;
  plan.operation.reset(operation);
  plan.a = layout_of(a);
  plan.b = layout_of(b);
  plan.out = layout_of(out);
  set(operation, CUBLASLT_MATMUL_DESC_TRANSA, operation_for(options.transpose_b));
  set(operation, CUBLASLT_MATMUL_DESC_TRANSB, operation_for(options.transpose_a));
  if (bias) {
    set(operation, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias.data);
  }

  cublasLtMatmulPreference_t preference = nullptr;
  check_cublas(cublasLtMatmulPreferenceCreate(&preference), "setting a preference");
  const Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> owner(preference);
  const uint32_t out_alignment = std::min(alignment_of(out), alignment_of(bias));
  set(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kMostCublasWorkspace);
  set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(b));
  set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(a));
  set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, out_alignment);
  set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, out_alignment);
  // The other ways to split a sum keep its parts in the type of the result, which may be bf16.
  set(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});

  int found = 0;
  const cublasStatus_t status =
      cublasLtMatmulAlgoGetHeuristic(handle_.get(), operation, plan.b.get(), plan.a.get(), plan.out.get(),
                                     plan.out.get(), preference, 1, &plan.choice, &found);
  if (status == CUBLAS_STATUS_NOT_SUPPORTED) return plan;
  check_cublas(status, "choosing an algorithm");
  plan.found = found > 0;
  return plan;
}

bool CublasGemm::gemm(Queue queue, View a, View b, View bias, View out, GemmOptions options) {
  // Its bias has the type of the result.
  if (bias && bias.dtype != out.dtype) return false;
  bias.stride = 0;
  for (View* view : {&a, &b, &out}) {
    if (view->rows == 1) view->stride = view->cols;
    if (view->size() == 0 || view->stride < view->cols || std::max(view->rows, view->stride) > INT32_MAX) return false;
  }
  const auto describe = [](const View& view) {
    return Key::value_type{view.rows, view.cols, view.stride, size_of(view.dtype), alignment_of(view)};
  };
  const Key key{describe(a), describe(b), describe(bias), describe(out), {options.transpose_a, options.transpose_b}};
  auto known = plans_.find(key);
  if (known == plans_.end()) known = plans_.emplace(key, make_plan(a, b, bias, out, options)).first;
  const Plan& plan = known->second;
  if (!plan.found) return false;

  if (bias) set(plan.operation.get(), CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias.data);
  const float alpha = 1;
  const float beta = out.accumulate ? 1 : 0;
  const size_t workspace_bytes = plan.choice.workspaceSize;
  check_cublas(cublasLtMatmul(handle_.get(), plan.operation.get(), &alpha, b.data, plan.b.get(), a.data, plan.a.get(),
                              &beta, out.data, plan.out.get(), out.data, plan.out.get(), &plan.choice.algo,
                              queue.scratch(workspace_bytes), workspace_bytes, queue),
               "multiplying");
  return true;
}

}  // namespace weft::cuda
