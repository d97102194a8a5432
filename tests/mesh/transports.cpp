#include "tests/mesh/transports.h"

namespace weft::testing {
namespace {

template <DeviceKind Kind>
void launch_on(const MeshShape& shape, Seconds timeout, const RankBody& body) {
  launch(shape, {.device = Kind, .kernels = {.threads = 1}, .timeout = timeout}, body);
}

constexpr Transport kTransports[] = {{"threads", launch_on<DeviceKind::cpu>},
                                     // On a machine with a GPU for each rank, these use NCCL too.
                                     {"cuda_fake_devices", launch_on<DeviceKind::cuda>, 1},
                                     {"cuda_nccl", launch_on<DeviceKind::cuda>, 4, false, false}};

INSTANTIATE_TEST_SUITE_P(, Communicators, ::testing::ValuesIn(kTransports), ::testing::PrintToStringParamName());

}  // namespace
}  // namespace weft::testing
