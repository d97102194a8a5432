#include <barrier>
#include <thread>

#include "tests/mesh/transports.h"
#include "weft/mesh/tcp/transport.h"

namespace weft::testing {
namespace {

/// The ranks are threads, so that tests can see them all, but their data goes through Gloo's sockets.
void run_over_gloo(const MeshShape& shape, Seconds timeout, const RankBody& body) {
  const int size = rank_count(shape);
  const auto job = std::make_shared<Job>(size);
  std::vector<std::string> addresses(size);
  std::barrier all_written(size);
  const auto run_rank = [&](int rank) {
    const auto exchange = [&](const std::string& own) {
      addresses[rank] = own;
      all_written.arrive_and_wait();
      return addresses;
    };
    DeviceMesh mesh;
    try {
      const Deadline deadline = deadline_after(Seconds(120));
      const auto device = make_cpu_device();
      auto transport = process::connect_gloo(job, rank, "127.0.0.1", exchange, deadline);
      mesh = DeviceMesh(
          shape, {device, make_kernels(*device, {.threads = 1}),
                  process::make_message_communicator(*device, std::move(transport), job, rank, deadline), timeout});
      body(mesh);
      job->mark_returned(rank);
    } catch (...) {
      job->record_error(std::current_exception());
    }
  };
  std::vector<std::jthread> threads(size);
  for (int rank = 0; rank < size; ++rank) threads[rank] = std::jthread(run_rank, rank);
  threads.clear();
  job->rethrow();
}

INSTANTIATE_TEST_SUITE_P(Sockets, Communicators, ::testing::Values(Transport{"gloo", run_over_gloo}),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace weft::testing
