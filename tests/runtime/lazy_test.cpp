// These calls reach NVIDIA's real libraries, and need no GPU.

#include <cublasLt.h>
#include <gmock/gmock.h>
#include <nccl.h>

#include "tests/support/errors.h"
#include "weft/runtime/cuda/lazy/library.h"

namespace weft::detail {
namespace {

using testing::fails_with;
using ::testing::HasSubstr;

TEST(LazyLibraries, PassOnArgumentsAndResults) {
  int version = 0;
  EXPECT_EQ(ncclGetVersion(&version), ncclSuccess);
  EXPECT_EQ(version / 10000, NCCL_MAJOR);
  EXPECT_THAT(ncclGetErrorString(ncclInvalidUsage), HasSubstr("invalid usage"));

  cublasLtMatrixLayout_t layout = nullptr;
  ASSERT_EQ(cublasLtMatrixLayoutCreate(&layout, CUDA_R_32F, 3, 5, 7), CUBLAS_STATUS_SUCCESS);
  const LazyLibrary cublas(fmt::format("libcublasLt.so.{}", CUBLAS_VER_MAJOR));
  const auto read =
      reinterpret_cast<decltype(&cublasLtMatrixLayoutGetAttribute)>(cublas.find("cublasLtMatrixLayoutGetAttribute"));
  int64_t stride = 0;
  size_t written = 0;
  EXPECT_EQ(read(layout, CUBLASLT_MATRIX_LAYOUT_LD, &stride, sizeof stride, &written), CUBLAS_STATUS_SUCCESS);
  EXPECT_EQ(stride, 7);
  EXPECT_EQ(cublasLtMatrixLayoutDestroy(layout), CUBLAS_STATUS_SUCCESS);
}

TEST(LazyLibraries, NameWhatIsMissing) {
  EXPECT_TRUE(
      fails_with({"needs libabsent.so.1", "LD_LIBRARY_PATH"}, [] { const LazyLibrary absent("libabsent.so.1"); }));
  EXPECT_TRUE(fails_with({"libc.so.6", "has no absent"}, [] { LazyLibrary("libc.so.6").find("absent"); }));
}

}  // namespace
}  // namespace weft::detail
