#include "weft/mesh/cuda/backends.h"
#include "weft/runtime/error.h"

namespace weft::detail {
namespace {

[[noreturn]] void fail_without_cuda() { fail("no GPU: weft was built without CUDA and NCCL."); }

}  // namespace

CopyEngineFactory fake_device_copy_engines(Device& /*device*/) { fail_without_cuda(); }

std::string nccl_unique_id() { fail_without_cuda(); }

std::unique_ptr<Communicator> make_nccl_communicator(Device& /*device*/, const std::string& /*unique_id*/, int /*rank*/,
                                                     const std::shared_ptr<Job>& /*job*/,
                                                     std::chrono::duration<double> /*timeout*/) {
  fail_without_cuda();
}

}  // namespace weft::detail
