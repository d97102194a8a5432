// A double of the cuBLASLt calls that weft makes. Matrices are column-major, and a call that the header or the manual
// rules out gets the status that they name.

#include <cublasLt.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "tests/cuda_host/kernels/faults.h"
#include "tests/cuda_host/kernels/warp.h"
#include "tests/cuda_host/streams.h"
#include "weft/runtime/dtype.h"

struct cublasLtContext {};

namespace {

constexpr size_t kWantedWorkspace = 1024;

bool is_aligned_to(const void* data, uint32_t bytes) { return reinterpret_cast<uintptr_t>(data) % bytes == 0; }

struct MatrixLayout {
  cudaDataType type;
  int64_t rows, cols, ld;

  float read(const void* data, int64_t row, int64_t col) const {
    if (type == CUDA_R_32F) return static_cast<const float*>(data)[row + col * ld];
    if (type == CUDA_R_8F_E4M3) return weft::cuda_host::from_e4m3(static_cast<const uint8_t*>(data)[row + col * ld]);
    return to_float(static_cast<const weft::BFloat16*>(data)[row + col * ld]);
  }
  void write(void* data, int64_t row, int64_t col, float value) const {
    if (type == CUDA_R_32F) {
      static_cast<float*>(data)[row + col * ld] = value;
    } else {
      static_cast<weft::BFloat16*>(data)[row + col * ld] = weft::to_bfloat16(value);
    }
  }
  /// op(matrix), column-major with no gaps.
  std::vector<float> gather(const void* data, bool transpose) const {
    std::vector<float> values(rows * cols);
    for (int64_t col = 0; col < cols; ++col) {
      for (int64_t row = 0; row < rows; ++row) {
        values[transpose ? col + row * cols : row + col * rows] = read(data, row, col);
      }
    }
    return values;
  }
};

struct MatmulDescription {
  int32_t transa = CUBLAS_OP_N;
  int32_t transb = CUBLAS_OP_N;
  uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  const void* bias = nullptr;
  const float *a_scales = nullptr, *b_scales = nullptr;
  int32_t a_scale_mode = 0, b_scale_mode = 0;
};

/// The algorithm that the heuristic offers is a copy of this: it relies on all that the caller has promised.
struct MatmulPreference {
  uint64_t workspace_bytes = 0;
  uint32_t reduction_schemes = CUBLASLT_REDUCTION_SCHEME_MASK;
  uint32_t alignment[4] = {256, 256, 256, 256};
};

template <class Object, class Handle>
Object& object_of(Handle handle) {
  return *reinterpret_cast<Object*>(handle);
}

template <class Object, class Handle>
cublasStatus_t create(Handle* handle, Object object) {
  *handle = reinterpret_cast<Handle>(new Object(object));
  return CUBLAS_STATUS_SUCCESS;
}

template <class Object, class Handle>
cublasStatus_t destroy(Handle handle) {
  delete &object_of<Object>(handle);
  return CUBLAS_STATUS_SUCCESS;
}

template <class Field>
cublasStatus_t assign(Field& field, const void* value, size_t bytes) {
  if (bytes != sizeof(Field)) return CUBLAS_STATUS_INVALID_VALUE;
  std::memcpy(static_cast<void*>(&field), value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

/// D = alpha op(A) op(B) + beta C + bias, where op(A) is [m, k] and the bias has one element for each row of D.
struct Matmul {
  MatmulDescription description;
  MatrixLayout a, b, c, d;
  /// A planted fault: products with a transposed B, as weight gradients have, leave out the last term of each sum.
  bool drops_a_term = weft::cuda_host::has_fault("cublas") && transposes_b();
  /// Another: in FP8, the first of B's scales serves for all its columns.
  bool reads_one_scale = weft::cuda_host::has_fault("cublas_fp8");

  Matmul(cublasLtMatmulDesc_t operation, cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c,
         cublasLtMatrixLayout_t d)
      : description(object_of<MatmulDescription>(operation)),
        a(object_of<MatrixLayout>(a)),
        b(object_of<MatrixLayout>(b)),
        c(object_of<MatrixLayout>(c)),
        d(object_of<MatrixLayout>(d)) {}

  bool transposes_a() const { return description.transa == CUBLAS_OP_T; }
  bool transposes_b() const { return description.transb == CUBLAS_OP_T; }
  bool has_bias() const { return description.epilogue == CUBLASLT_EPILOGUE_BIAS; }
  int64_t depth() const { return transposes_a() ? a.rows : a.cols; }

  bool is_fp8() const { return a.type == CUDA_R_8F_E4M3; }

  /// FP8 has one layout, and everything must come in whole vectors of 16 bytes. We know only scales for each line.
  bool suits_fp8() const {
    constexpr int32_t kScaleForEachLine = 3;
    const int64_t in_vector = d.type == CUDA_R_32F ? 4 : 8;
    return transposes_a() && !transposes_b() && depth() % 16 == 0 && a.ld % 16 == 0 && b.ld % 16 == 0 &&
           d.rows % in_vector == 0 && c.ld % in_vector == 0 && d.ld % in_vector == 0 && d.type != a.type &&
           description.a_scale_mode == kScaleForEachLine && description.b_scale_mode == kScaleForEachLine &&
           std::ranges::all_of(std::array{description.a_scales, description.b_scales},
                               [](const float* scales) { return scales != nullptr && is_aligned_to(scales, 16); });
  }

  cublasStatus_t validate() const {
    for (const MatrixLayout& matrix : {a, b, c, d}) {
      if (matrix.rows < 1 || matrix.cols < 1 || matrix.ld < matrix.rows) return CUBLAS_STATUS_INVALID_VALUE;
    }
    if ((transposes_a() ? a.cols : a.rows) != d.rows || (transposes_b() ? b.rows : b.cols) != d.cols ||
        (transposes_b() ? b.cols : b.rows) != depth() || c.rows != d.rows || c.cols != d.cols) {
      return CUBLAS_STATUS_INVALID_VALUE;
    }
    const bool has_types =
        a.type == b.type && c.type == d.type && (is_fp8() ? suits_fp8() : d.type == a.type || d.type == CUDA_R_32F);
    const bool has_epilogue = has_bias() || description.epilogue == CUBLASLT_EPILOGUE_DEFAULT;
    return has_types && has_epilogue ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED;
  }

  void run(float alpha, const void* a_data, const void* b_data, float beta, const void* c_data, void* d_data) const {
    const std::vector<float> left = a.gather(a_data, transposes_a());
    const std::vector<float> right = b.gather(b_data, transposes_b());
    for (int64_t col = 0; col < d.cols; ++col) {
      std::vector<float> sums(d.rows);
      multiply(left.data(), &right[col * depth()], sums.data(), d.rows, depth() - (drops_a_term ? 1 : 0));
      for (int64_t row = 0; row < d.rows; ++row) {
        if (is_fp8())
          sums[row] = sums[row] * description.a_scales[row] * description.b_scales[reads_one_scale ? 0 : col];
        const float old = beta == 0 ? 0 : beta * c.read(c_data, row, col);
        d.write(d_data, row, col, alpha * sums[row] + old + (has_bias() ? d.read(description.bias, row, 0) : 0));
      }
    }
  }

  /// Touches only this file's own vectors, and is many times faster unwatched.
  __attribute__((no_sanitize("address", "undefined"), noinline)) static void multiply(const float* matrix,
                                                                                      const float* vector, float* sums,
                                                                                      int64_t rows, int64_t cols) {
    for (int64_t col = 0; col < cols; ++col) {
      for (int64_t row = 0; row < rows; ++row) sums[row] += matrix[row + col * rows] * vector[col];
    }
  }
};

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

const char* cublasLtGetStatusString(cublasStatus_t status) {
  return status == CUBLAS_STATUS_INVALID_VALUE ? "an invalid value" : "not supported";
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) { return create(handle, cublasLtContext{}); }
cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return destroy<cublasLtContext>(handle); }

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type, uint64_t rows,
                                          uint64_t cols, int64_t ld) {
  if (type != CUDA_R_32F && type != CUDA_R_16BF && type != CUDA_R_8F_E4M3) return CUBLAS_STATUS_NOT_SUPPORTED;
  return create(layout, MatrixLayout{type, static_cast<int64_t>(rows), static_cast<int64_t>(cols), ld});
}
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) { return destroy<MatrixLayout>(layout); }

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation, cublasComputeType_t compute,
                                        cudaDataType_t scale) {
  if (compute != CUBLAS_COMPUTE_32F || scale != CUDA_R_32F) return CUBLAS_STATUS_NOT_SUPPORTED;
  return create(operation, MatmulDescription{});
}
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) {
  return destroy<MatmulDescription>(operation);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, size_t bytes) {
  auto& description = object_of<MatmulDescription>(operation);
  switch (attribute) {
    case CUBLASLT_MATMUL_DESC_TRANSA: return assign(description.transa, value, bytes);
    case CUBLASLT_MATMUL_DESC_TRANSB: return assign(description.transb, value, bytes);
    case CUBLASLT_MATMUL_DESC_EPILOGUE: return assign(description.epilogue, value, bytes);
    case CUBLASLT_MATMUL_DESC_BIAS_POINTER: return assign(description.bias, value, bytes);
    case CUBLASLT_MATMUL_DESC_A_SCALE_POINTER: return assign(description.a_scales, value, bytes);
    case CUBLASLT_MATMUL_DESC_B_SCALE_POINTER: return assign(description.b_scales, value, bytes);
#if CUBLAS_VERSION >= 120900
    case CUBLASLT_MATMUL_DESC_A_SCALE_MODE: return assign(description.a_scale_mode, value, bytes);
    case CUBLASLT_MATMUL_DESC_B_SCALE_MODE: return assign(description.b_scale_mode, value, bytes);
#endif
    default: return CUBLAS_STATUS_NOT_SUPPORTED;
  }
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return create(preference, MatmulPreference{});
}
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return destroy<MatmulPreference>(preference);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t handle,
                                                    cublasLtMatmulPreferenceAttributes_t attribute, const void* value,
                                                    size_t bytes) {
  auto& preference = object_of<MatmulPreference>(handle);
  switch (attribute) {
    case CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES: return assign(preference.workspace_bytes, value, bytes);
    case CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK: return assign(preference.reduction_schemes, value, bytes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES: return assign(preference.alignment[0], value, bytes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES: return assign(preference.alignment[1], value, bytes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES: return assign(preference.alignment[2], value, bytes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES: return assign(preference.alignment[3], value, bytes);
    default: return CUBLAS_STATUS_NOT_SUPPORTED;
  }
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t handle, int wanted,
                                              cublasLtMatmulHeuristicResult_t results[], int* found) {
  *found = 0;
  if (wanted < 1) return CUBLAS_STATUS_INVALID_VALUE;
  const Matmul matmul(operation, a, b, c, d);
  if (const cublasStatus_t status = matmul.validate()) return status;
  MatmulPreference algorithm = object_of<MatmulPreference>(handle);
  if (matmul.is_fp8() && std::ranges::min(algorithm.alignment) < 16) return CUBLAS_STATUS_NOT_SUPPORTED;
  if (weft::cuda_host::has_fault("cublas_refuses")) return CUBLAS_STATUS_NOT_SUPPORTED;
  algorithm.workspace_bytes = std::min(algorithm.workspace_bytes, kWantedWorkspace);
  results[0] = {.workspaceSize = algorithm.workspace_bytes, .state = CUBLAS_STATUS_SUCCESS};
  static_assert(sizeof algorithm <= sizeof results->algo);
  std::memcpy(&results->algo, &algorithm, sizeof algorithm);
  *found = 1;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t operation, const void* alpha,
                              const void* a, cublasLtMatrixLayout_t a_layout, const void* b,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void* c,
                              cublasLtMatrixLayout_t c_layout, void* d, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* chosen, void* workspace, size_t workspace_bytes,
                              cudaStream_t stream) {
  const Matmul matmul(operation, a_layout, b_layout, c_layout, d_layout);
  if (const cublasStatus_t status = matmul.validate()) return status;
  MatmulPreference algorithm;
  std::memcpy(static_cast<void*>(&algorithm), chosen, sizeof algorithm);
  if (workspace_bytes < algorithm.workspace_bytes || !is_aligned_to(workspace, 256) ||
      (matmul.has_bias() && matmul.description.bias == nullptr)) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  if (!std::ranges::equal(std::initializer_list<const void*>{a, b, c, d}, algorithm.alignment, is_aligned_to)) {
    return CUBLAS_STATUS_NOT_SUPPORTED;
  }
  // The scalars and the descriptors are read now, and the matrices in the stream's order.
  const auto work = [=, alpha = *static_cast<const float*>(alpha), beta = *static_cast<const float*>(beta)] {
    std::fill_n(static_cast<std::byte*>(workspace), algorithm.workspace_bytes, std::byte{0xff});
    matmul.run(alpha, a, b, beta, c, d);
  };
  return weft::cuda_host::enqueue(stream, work) == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
