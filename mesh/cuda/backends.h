#pragma once

#include <memory>
#include <string>

#include "weft/mesh/job.h"
#include "weft/mesh/threads/copy_engine.h"

// The ways for ranks on GPUs to communicate. In a build without CUDA these throw.

namespace weft::detail {

/// For a ThreadWorld of fake devices, all on `device`'s GPU. They meet on the host, so `device` gives up CUDA graphs.
CopyEngineFactory fake_device_copy_engines(Device& device);

/// Bytes that one rank makes, and passes to all the ranks that will form a communicator.
std::string nccl_unique_id();

/// Called by each of the job's ranks, on a GPU of its own. From now on every wait of `device`'s host thread, in a
/// collective or not, ends when the job fails or after `timeout`.
std::unique_ptr<Communicator> make_nccl_communicator(Device& device, const std::string& unique_id, int rank,
                                                     const std::shared_ptr<Job>& job,
                                                     std::chrono::duration<double> timeout);

}  // namespace weft::detail
