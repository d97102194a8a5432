#include "weft/mesh/cuda/nccl_session.h"

#include <algorithm>
#include <utility>

#include "weft/mesh/collective_checks.h"
#include "weft/mesh/cuda/nccl_setup.h"
#include "weft/runtime/error.h"
#include "weft/runtime/scope_exit.h"

namespace weft::detail {
namespace {

bool in_progress(ncclComm_t communicator) {
  ncclResult_t state = ncclSuccess;
  check_nccl(ncclCommGetAsyncError(communicator, &state));
  check_nccl(state);
  return state == ncclInProgress;
}

}  // namespace

void check_nccl(ncclResult_t status) {
  if (status == ncclSuccess || status == ncclInProgress) return;
  fail("NCCL failed: {}. {} Run with NCCL_DEBUG=WARN for more.", ncclGetErrorString(status), ncclGetLastError(nullptr));
}

NcclSession::NcclSession(Device& device, int rank, std::shared_ptr<Job> job, std::chrono::duration<double> timeout)
    : device_(device.shared_from_this(), &CudaDevice::from(device)),
      rank_(rank),
      job_(std::move(job)),
      timeout_(timeout),
      shared_stream_(nccl_orders_launches() ? nullptr : device_->add_communication_stream()) {
  device_->set_watchdog([this](auto waited) {
    if (!ended_) guarded([&] { watch(waited); });
  });
}

NcclSession::~NcclSession() {
  abort();
  device_->set_watchdog(nullptr);
}

NcclComm NcclSession::connect(const ncclUniqueId& id) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclComm_t world = nullptr;
  check_nccl(ncclCommInitRankConfig(&world, job_->size(), id, rank_, &config));
  return adopt(world);
}

NcclComm NcclSession::split(ncclComm_t parent, int color, int key) {
  check_nccl(ncclCommSplit(parent, color, key, &child_, nullptr));
  settle(parent);
  return child_ != nullptr ? adopt(child_) : NcclComm{};
}

NcclComm NcclSession::adopt(ncclComm_t handle) {
  settle(communicators_.emplace_back(handle));
  return {handle, has_one_stream() ? shared_stream_ : device_->add_communication_stream()};
}

void NcclSession::issue(ncclComm_t communicator, const std::function<void()>& calls) {
  ncclResult_t status = ncclSuccess;
  check_nccl(ncclGroupStart());
  {
    const ScopeExit end([&] { status = ncclGroupEnd(); });
    calls();
  }
  check_nccl(status);
  settle(communicator);
}

void NcclSession::settle(ncclComm_t communicator) {
  device_->wait_until([&] { return !in_progress(communicator); });
}

void NcclSession::awaiting(const Awaited& awaited, const std::function<void()>& body) {
  const ScopeExit restore([this, outer = std::exchange(awaited_, &awaited)] { awaited_ = outer; });
  body();
}

void NcclSession::guarded(const std::function<void()>& body) {
  try {
    job_->check();
    check(!ended_, "rank {} used NCCL after it had abandoned a collective or finished.", rank_);
    body();
  } catch (...) {
    job_->record_error(std::current_exception());
    abort();
    throw;
  }
}

void NcclSession::issue_postponed() {
  if (const auto postponed = std::exchange(postponed_, nullptr)) postponed();
}

void NcclSession::watch(std::chrono::duration<double> waited) {
  std::ranges::for_each(communicators_, in_progress);  // Throws if NCCL has met an error in the background.
  if (awaited_ == nullptr) {
    if (rank_ == 0 && job_->patience().runs_out(waited)) {
      fmt::print(stderr, "warning: rank 0 has waited {:.0f} s for its GPU, in a long step or for a peer.\n",
                 waited.count());
    }
    if (waited < timeout_) return;
    // A graph doesn't say how far it has got, and a peer may have returned with all its work done.
    int peer = 0;
    while (peer < job_->size() && !job_->has_returned(peer)) ++peer;
    fail("rank {} timed out waiting for its GPU, most likely in a collective that a peer never joined. {}", rank_,
         peer < job_->size() ? fmt::format("Check why rank {} has returned: it may have run fewer steps.", peer)
                             : "If ranks are only slow, raise the timeout.");
  }
  const auto& [ranks, what, together] = *awaited_;
  const auto returned = [&](int peer) { return job_->has_returned(peer); };
  // A peer may have returned just after playing its part, a moment before that shows here.
  constexpr std::chrono::seconds kGrace(1);
  if (waited > kGrace && (together ? std::ranges::any_of(ranks, returned) : std::ranges::all_of(ranks, returned))) {
    fail("{}", describe_early_return(*std::ranges::find_if(ranks, returned), rank_, what));
  }
  job_->patience().warn(rank_, waited, [this] { return awaited_->ranks; }, [this] { return awaited_->what; });
  if (waited >= timeout_) fail("{}", describe_timeout(rank_, ranks, what));
}

void NcclSession::abort() noexcept {
  // Nothing can be torn down during a capture. The error ends that, and the session is aborted further up.
  if (device_->graphs().capturing() || std::exchange(ended_, true)) return;
  postponed_ = nullptr;
  // NCCL waits for the graphs that use a communicator, and a graph may be stuck in any of them: hence the group.
  device_->graphs().discard();
  ncclGroupStart();
  for (ncclComm_t communicator : communicators_) ncclCommAbort(communicator);
  ncclGroupEnd();
  device_->drain_communication();
}

void NcclSession::close() {
  device_->synchronize();
  device_->graphs().discard();
  check_nccl(ncclGroupStart());
  for (ncclComm_t communicator : communicators_) ncclCommFinalize(communicator);
  check_nccl(ncclGroupEnd());
  for (ncclComm_t communicator : communicators_) settle(communicator);
  std::ranges::for_each(communicators_, ncclCommDestroy);
  ended_ = true;
}

}  // namespace weft::detail
