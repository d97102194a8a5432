#pragma once

#include <nccl.h>

#include <functional>
#include <string>
#include <vector>

#include "weft/mesh/job.h"
#include "weft/runtime/cuda/cuda_device.h"

namespace weft::detail {

/// Throws unless `status` is success, or says that the call is still in progress.
void check_nccl(ncclResult_t status);

/// One of NCCL's communicators, and the stream that its kernels go on.
struct NcclComm {
  ncclComm_t handle = nullptr;
  cudaStream_t stream = nullptr;
};

/// One rank's NCCL communicators, which live and die together. They are non-blocking, so the thread is never inside
/// NCCL for long, and the session is the device's watchdog: any wait of the host can end in an abort.
///
/// Each communicator has a stream of its own, so their kernels run side by side. That can't deadlock, because NCCL
/// starts them in the order in which they were issued, and all ranks issue them in the same order. If the user turns
/// NCCL's ordering off, they share one stream.
class NcclSession {
 public:
  /// Whom the host is waiting for, and in what.
  struct Awaited {
    std::vector<int> ranks;  ///< In the job.
    std::string what;
    bool together = true;  ///< Whether none of the ranks can be done with it before this one.
  };

  NcclSession(Device& device, int rank, std::shared_ptr<Job> job, std::chrono::duration<double> timeout);
  NcclSession(const NcclSession&) = delete;
  NcclSession& operator=(const NcclSession&) = delete;
  ~NcclSession();

  CudaDevice& device() const { return *device_; }
  int rank() const { return rank_; }
  int size() const { return job_->size(); }
  bool has_one_stream() const { return shared_stream_ != nullptr; }

  /// Each is called by all the ranks concerned. The session owns the result.
  NcclComm connect(const ncclUniqueId& id);
  /// The handle is null for the color NCCL_SPLIT_NOCOLOR.
  NcclComm split(ncclComm_t parent, int color, int key);

  /// Makes the NCCL calls in `calls` as one group. On return its kernel is on the stream.
  void issue(ncclComm_t communicator, const std::function<void()>& calls);

  /// Calls `body`, and names `awaited` if one of its waits is in vain.
  void awaiting(const Awaited& awaited, const std::function<void()>& body);
  /// Calls `body`. An error from it ends the job and the session.
  void guarded(const std::function<void()>& body);

  /// Keeps `issue` for the next call of `issue_postponed`.
  void postpone(std::function<void()> issue) { postponed_ = std::move(issue); }
  void issue_postponed();

  void abort() noexcept;
  void close();

 private:
  /// Takes a communicator that is being made, and waits until it is ready.
  NcclComm adopt(ncclComm_t handle);
  /// Waits until no call on `communicator` is in progress.
  void settle(ncclComm_t communicator);
  void watch(std::chrono::duration<double> waited);

  std::shared_ptr<CudaDevice> device_;
  int rank_;
  std::shared_ptr<Job> job_;
  std::chrono::duration<double> timeout_;
  cudaStream_t shared_stream_;  ///< Null unless all communicators share one.
  std::vector<ncclComm_t> communicators_;
  ncclComm_t child_ = nullptr;  ///< NCCL writes the result of a split here, later, from a thread of its own.
  const Awaited* awaited_ = nullptr;
  std::function<void()> postponed_;
  bool ended_ = false;
};

}  // namespace weft::detail
