// A parameter server. One worker holds the model, and four trainers train it at once, each at its own pace and on its
// own data. Their backward passes overlap each other and each other's updates.

#include <weft/nn/layers.h>
#include <weft/rpc/rpc.h>

#include <cstdio>
#include <random>

namespace {

namespace rpc = weft::rpc;

constexpr int kWidth = 32, kRows = 32, kSteps = 60;

struct Classifier : weft::Layer<Classifier> {
  weft::Linear hidden{2, kWidth, {.bias = true, .deviation = 1}}, head{kWidth, 2};

  Classifier() { register_modules({{"hidden", hidden}, {"head", head}}); }
  weft::DTensor forward(const weft::DTensor& points) const { return head(weft::relu(hidden(points))); }
};

/// The loss on some random points, whose class is whether their two coordinates have the same sign.
weft::DTensor loss_of(const rpc::RemoteModule& model, int rows, std::mt19937& random) {
  std::vector<float> points(2 * rows);
  std::vector<int32_t> classes(rows);
  for (float& coordinate : points) coordinate = std::normal_distribution<float>()(random);
  for (int row = 0; row < rows; ++row) classes[row] = points[2 * row] * points[2 * row + 1] > 0 ? 1 : 0;

  const weft::DeviceMesh& mesh = model.worker().mesh();
  const auto on_mesh = [&](const weft::Tensor& x) { return weft::DTensor::from_local(x, mesh, {weft::Replicate{}}); };
  const weft::DTensor logits = model(on_mesh(weft::Tensor::from_values(mesh.device(), {rows, 2}, points)));
  return weft::cross_entropy(logits, on_mesh(weft::Tensor::from_values(mesh.device(), {rows}, classes))).mean();
}

const rpc::Function make_model("make_model",
                               [](rpc::Worker& server) { return rpc::host(server, std::make_shared<Classifier>()); });

const rpc::Function train("train", [](rpc::Worker& trainer, const rpc::RemoteModule& model) {
  const rpc::DistributedOptimizer optimizer({model}, weft::Sgd{.lr = 0.1});
  std::mt19937 random(trainer.index());
  for (int step = 1; step <= kSteps; ++step) {
    const weft::DTensor loss = loss_of(model, kRows, random);
    optimizer.step(rpc::backward(trainer, loss));
    if (step % 20 == 0) fmt::print("{}  step {}  loss {:.3f}\n", trainer.name(), step, loss.item());
  }
});

void run(rpc::Worker& worker) {
  if (worker.role() != "server") return;
  const rpc::RemoteModule model = worker.remote("server", make_model);
  std::vector<rpc::Future<void>> runs;
  // A whole training run is one call here, so it gets more than the usual minute.
  for (const std::string& trainer : worker.workers("trainer")) {
    runs.push_back(worker.rpc_async({trainer, std::chrono::hours(1)}, train, model));
  }
  rpc::wait_all(runs);

  std::mt19937 random(100);
  const float loss = loss_of(model, 1000, random).item();
  fmt::print("held-out loss {:.3f}\n", loss);
  weft::check(loss < 0.25, "the loss should have fallen from 0.69 to under 0.25, but is {}.", loss);
}

}  // namespace

int main() try {
  rpc::launch({{"server"}, {"trainer", 4}}, {make_model, train}, run);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
