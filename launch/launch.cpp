#include "weft/launch/launch.h"

#include <algorithm>
#include <thread>

#include "weft/launch/connect.h"
#include "weft/launch/membership.h"
#include "weft/launch/rank_context.h"
#include "weft/mesh/cuda/backends.h"
#include "weft/mesh/threads/thread_world.h"
#include "weft/runtime/error.h"
#include "weft/runtime/host.h"

namespace weft {

using namespace detail;

namespace {

static_assert(kMaxThreadRanks <= CopyEngine::kMaxSummands);

/// Gives a rank its device and its world communicator. Called on that rank's thread.
using Connector = std::function<RankResources(int rank)>;

/// Shares out the cores among the `local_ranks` of this host.
KernelOptions share_cores(KernelOptions options, int local_ranks) {
  const int cores = available_cores();
  if (options.threads == 0) options.threads = std::max(1, cores / local_ranks);
  options.spin = options.threads <= cores / local_ranks;
  return options;
}

Connector connect_threads(const std::shared_ptr<Job>& job, const LaunchOptions& options) {
  const int size = job->size(), gpus = options.device == DeviceKind::cpu ? 0 : gpu_count();
  const bool cuda = options.device ? options.device == DeviceKind::cuda : gpus > 0;
  if (size > 1 && size <= gpus) {
    process::keep_nccl_on_loopback();
    return [job, id = nccl_unique_id(), timeout = options.timeout](int rank) {
      const auto device = make_cuda_device(rank);
      return RankResources{.device = device, .world = make_nccl_communicator(*device, id, rank, job, timeout)};
    };
  }
  if (size > 1 && gpus > 0) {
    static std::once_flag said;
    std::call_once(said, [&] {
      fmt::print(stderr, "weft: {} ranks but {} GPU{}, so all run as fake devices on GPU 0.\n", size, gpus,
                 gpus == 1 ? "" : "s");
    });
  }
  const ThreadWorld world(job, options.kernels.spin);
  return [size, cuda, world](int rank) {
    const auto device = cuda ? make_cuda_device(0) : make_cpu_device();
    if (size == 1) return RankResources{.device = device, .world = make_solo_communicator(*device)};
    const CopyEngineFactory make_engine = cuda ? fake_device_copy_engines(*device) : HostCopyEngine::make;
    return RankResources{.device = device, .world = world.join(rank, *device, make_engine)};
  };
}

/// Runs one rank from beginning to end. An error is recorded in `job`, not thrown.
void run_rank(int rank, const RankContext& context, const Connector& connect, const MeshShape& shape,
              const LaunchOptions& options, const RankBody& body) {
  Job& job = *context.job;
  // The mesh outlives the catch block, so that peers learn of an error before this rank's connections close.
  DeviceMesh mesh;
  try {
    RankResources resources = connect(rank);
    if (options.communicator) {
      resources.world = options.communicator(std::move(resources.world), *resources.device);
      check(resources.world != nullptr, "LaunchOptions::communicator returned no communicator.");
    }
    resources.kernels = make_kernels(*resources.device, options.kernels);
    resources.timeout = options.timeout;
    mesh = DeviceMesh(shape, std::move(resources));
    body(mesh, context);
    mesh.device().synchronize();
    mesh.communicator().close(mesh.deadline());
    job.mark_returned(rank);
  } catch (...) {
    job.record_error(std::current_exception());
  }
}

void run_as_process(const process::Assignment& assignment, const MeshShape& shape, LaunchOptions options,
                    const RankBody& body) {
  const DeviceKind device = options.device ? *options.device : gpu_count() > 0 ? DeviceKind::cuda : DeviceKind::cpu;
  const std::shared_ptr<process::ProcessGroup> group = process::Membership::take_group(assignment, options.timeout);
  options.kernels = share_cores(options.kernels, group->ranks_on_these_cores());
  const auto connect = [&](int /*rank*/) { return process::connect(*group, shape, device); };
  run_rank(group->rank(), {group->job(), group.get(), options.kernels}, connect, shape, options, body);
  group->leave();
}

}  // namespace

void detail::launch_ranks(const MeshShape& shape, const LaunchOptions& options, const RankBody& body) {
  const int size = rank_count(shape);
  check(options.timeout.count() > 0, "the timeout must be positive, not {} s.", options.timeout.count());
  check(options.kernels.threads >= 0, "a rank can't have {} threads.", options.kernels.threads);
  if (const auto assignment = process::read_assignment()) return run_as_process(*assignment, shape, options, body);
  check(size <= kMaxThreadRanks, R"(mesh "{}" has {} ranks, and one process runs at most {}; use `weft launch`.)",
        to_string(shape), size, kMaxThreadRanks);

  LaunchOptions resolved = options;
  resolved.kernels = share_cores(options.kernels, size);
  const auto job = std::make_shared<Job>(size);
  const Connector connect = connect_threads(job, resolved);
  const RankContext context{job, nullptr, resolved.kernels};
  std::vector<std::jthread> threads;
  try {
    for (int rank = 0; rank < size; ++rank) {
      threads.emplace_back([&, rank] { run_rank(rank, context, connect, shape, resolved, body); });
    }
  } catch (const std::system_error& error) {
    job->throw_error(fmt::format("the system refused a thread for rank {}: {}.", threads.size(), error.what()));
  }
  threads.clear();
  job->rethrow();
}

void launch(const MeshShape& shape, const LaunchOptions& options, const std::function<void(DeviceMesh)>& body) {
  launch_ranks(shape, options, [&](const DeviceMesh& mesh, const RankContext& /*context*/) { body(mesh); });
}

}  // namespace weft
