#include "weft/mesh/cuda/nccl_setup.h"

#include <cstdlib>
#include <string_view>

#include "weft/mesh/cuda/nccl_session.h"
#include "weft/runtime/error.h"

namespace weft::detail {
namespace {

constexpr const char* kLaunchOrderVariable = "NCCL_LAUNCH_ORDER_IMPLICIT";

}  // namespace

void set_up_nccl() {
  // Implicit launch order came with 2.26, whose non-blocking communicators are known to hang.
  int version = 0;
  check_nccl(ncclGetVersion(&version));
  check(version >= NCCL_VERSION(2, 27, 0),
        "several GPUs need NCCL 2.27 or later, but {}.{}.{} was loaded. Put a newer libnccl.so.2, such as the one that "
        "comes with PyTorch 2.8 or later, on LD_LIBRARY_PATH.",
        version / 10000, version / 100 % 100, version % 100);

  setenv(kLaunchOrderVariable, "1", /*overwrite=*/0);
  // A graph that mixes small transfers with large registered ones can hang over RDMA, and FSDP's groups mix them.
  setenv("NCCL_GRAPH_REGISTER", "0", /*overwrite=*/0);
  // Mixing lets a plain call overlap a graph, by a mechanism that can deadlock in the driver. NcclCommunicator drains
  // the GPU before each plain call, so it has no need of that.
  setenv("NCCL_GRAPH_MIXING_SUPPORT", "0", /*overwrite=*/0);
}

bool nccl_orders_launches() {
  const char* value = std::getenv(kLaunchOrderVariable);
  return value != nullptr && std::string_view(value) == "1";
}

}  // namespace weft::detail
