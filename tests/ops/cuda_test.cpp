#include <cuda_runtime_api.h>

#include "tests/ops/op_test.h"
#include "weft/dtensor/custom_op.h"
#include "weft/dtensor/emit.h"
#include "weft/runtime/executable.h"

namespace weft::testing {

using namespace detail;

namespace {

WEFT_OP_SUITE(CustomCudaOp);

TEST_P(CustomCudaOp, RunsInOrderWithBuiltInOpsWhenReplayed) {
  if (on_cpu()) GTEST_SKIP() << "it has only a CUDA kernel";
  const auto copy = [](std::span<const View> v, cudaStream_t stream) {
    ASSERT_EQ(cudaMemcpyAsync(v[1].data, v[0].data, v[0].size() * sizeof(float), cudaMemcpyDefault, stream),
              cudaSuccess);
  };
  const CustomOp op{"copy", {"... -> ..."}, {.cuda = copy}};
  on_mesh({{"x", 2}}, [&](const DeviceMesh& mesh) {
    const DTensor x = counting(mesh, {4}, Shard{0});
    const auto double_and_add_one = [&] { emit_copy(mesh, (op({x * 2})[0] + 1).to_local(), write_to(x.to_local())); };
    Executable program(mesh.device(), mesh.device().recorder().record(double_and_add_one));
    for (int run = 0; run < 3; ++run) program.run();
    expect_values(x, {4}, {7, 15, 23, 31});
    EXPECT_TRUE(fails_with({"host_only", "no CUDA kernel"}, [&] { CustomOp{"host_only", {"d -> d"}}({x}); }));
  });
}

}  // namespace
}  // namespace weft::testing
