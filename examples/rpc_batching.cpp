// A server that batches requests. Each client sends one row at a time. The server defers its replies until it has a
// row from every client, and then runs the model once for them all.

#include <weft/nn/layers.h>
#include <weft/rpc/rpc.h>

#include <cstdio>

namespace {

namespace rpc = weft::rpc;

constexpr int kWidth = 16, kClients = 4, kRequests = 25;

class Server {
 public:
  explicit Server(rpc::Worker& worker) : worker_(worker), batch_(worker) {
    model_.freeze();
    weft::materialize(model_, worker.mesh());
  }

  /// Returning a future defers the reply, and leaves the server free to take the next request.
  rpc::Future<weft::DTensor> predict(const weft::DTensor& row) {
    const int64_t place = std::ssize(rows_);
    rows_.push_back(row);
    auto reply =
        batch_.future().then([place](const weft::DTensor& all) { return weft::slice(all, 0, place, place + 1); });
    if (rows_.size() == kClients) {
      const weft::DTensor results = model_(weft::concatenate(std::exchange(rows_, {}), 0));
      std::exchange(batch_, rpc::Promise<weft::DTensor>(worker_)).set_result(results);
      ++batches;
    }
    return reply;
  }

  weft::DTensor predict_alone(const weft::DTensor& row) const { return model_(row); }

  int batches = 0;

 private:
  rpc::Worker& worker_;
  weft::Linear model_{kWidth, kWidth};
  std::vector<weft::DTensor> rows_;
  rpc::Promise<weft::DTensor> batch_;  ///< The results for `rows_`.
};

const rpc::Function predict("predict", &Server::predict);
const rpc::Function predict_alone("predict_alone", &Server::predict_alone);

const rpc::Function run_client("run_client", [](rpc::Worker& client, const rpc::RRef<Server>& server) {
  for (int request = 0; request < kRequests; ++request) {
    const weft::DTensor row = weft::full(client.mesh(), {1, kWidth}, client.index() + 0.1F * request);
    const weft::DTensor batched = server.rpc_sync(predict, row);
    const float error = weft::max(weft::abs(batched - server.rpc_sync(predict_alone, row))).item();
    weft::check(error < 1e-4, "{} should get the result for its own row, but is off by {}.", client.name(), error);
  }
});

void run(rpc::Worker& worker) {
  if (worker.role() != "server") return;
  const auto server = worker.make_rref<Server>(worker);
  std::vector<rpc::Future<void>> clients;
  for (const std::string& name : worker.workers("client")) {
    clients.push_back(worker.rpc_async(name, run_client, server));
  }
  rpc::wait_all(clients);

  const int batches = server.local_value().batches;
  fmt::print("{} requests in {} batches\n", kClients * kRequests, batches);
  weft::check(batches == kRequests, "there should be {} batches, not {}.", kRequests, batches);
}

}  // namespace

int main() try {
  rpc::launch({{"server"}, {"client", kClients}}, {predict, predict_alone, run_client}, run);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
