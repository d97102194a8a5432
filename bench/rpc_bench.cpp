// Times remote calls between two workers on the CPU, with the same work as rpc_peer.py. It prints one line of JSON.
//
//     weft launch --nproc-per-node 2 -- rpc_bench [--quick]
//
// Without a launcher, the workers are threads. --quick does a hundredth of the work, as a test.

#include <algorithm>
#include <cstdio>

#include "weft/rpc/launch.h"

namespace weft {
namespace {

const rpc::Function echo("echo", [](const Tensor& x) { return x; });

double median_seconds(int times, const std::function<void()>& work) {
  std::vector<double> seconds(times);
  for (double& taken : seconds) {
    const auto start = std::chrono::steady_clock::now();
    work();
    taken = rpc::Seconds(std::chrono::steady_clock::now() - start).count();
  }
  std::ranges::sort(seconds);
  return seconds[times / 2];
}

void measure(rpc::Worker& worker, int divisor) {
  const auto ones = [&](int size) {
    return Tensor::from_values(worker.mesh().device(), {size}, std::vector<float>(size, 1));
  };
  const Tensor small = ones(1), large = ones((16 << 20) / divisor);
  const int calls = 1000 / divisor;

  const double round_trip = median_seconds(2000 / divisor, [&] { worker.rpc_sync("worker1", echo, small); });
  const double burst = median_seconds(5, [&] {
    std::vector<rpc::Future<Tensor>> replies(calls);
    for (auto& reply : replies) reply = worker.rpc_async("worker1", echo, small);
    rpc::wait_all(replies);
  });
  const double bulk = median_seconds(9, [&] { worker.rpc_sync("worker1", echo, large); });

  check(worker.rpc_sync("worker1", echo, large).values() == large.values(), "the tensor came back changed.");
  fmt::print(
      "{{\"round_trip_microseconds\": {:.0f}, \"calls_per_second\": {:.0f}, \"gigabytes_per_second\": {:.2f}}}\n",
      round_trip * 1e6, calls / burst, 2.0 * large.size() * sizeof(float) / bulk / 1e9);
}

}  // namespace
}  // namespace weft

int main(int argc, char** argv) try {
  const bool quick = argc == 2 && std::string_view(argv[1]) == "--quick";
  weft::check(argc == 1 || quick, "usage: rpc_bench [--quick]");
  weft::rpc::launch({{"worker", 2}}, {weft::echo}, {.launch = {.device = weft::DeviceKind::cpu}},
                    [&](weft::rpc::Worker& worker) {
                      if (worker.index() == 0) weft::measure(worker, quick ? 100 : 1);
                    });
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
