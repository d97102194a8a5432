// Data parallelism combined with remote calls. An embedding table lives in a server's host memory. Two trainers look up
// their own tokens in it, and share a dense head by DDP. Each step's gradients are compared with those of one process.

#include <weft/fsdp/replicate.h>
#include <weft/nn/layers.h>
#include <weft/rpc/rpc.h>

#include <cstdio>

namespace {

namespace rpc = weft::rpc;

constexpr int kVocabulary = 12, kWidth = 16, kBatch = 9, kSteps = 20;
constexpr weft::Sgd kRule{.lr = 0.5};

weft::DTensor tokens_at(const weft::DeviceMesh& mesh, int first) {
  std::vector<int32_t> ids(kBatch);
  for (int i = 0; i < kBatch; ++i) ids[i] = (first + i) % kVocabulary;
  return weft::distribute_tensor(weft::Tensor::from_values(mesh.device(), {kBatch}, ids), mesh, {weft::Shard{0}});
}

/// The whole model in one place, to compare with. Fresh weights depend only on the seed and the parameter's name.
struct OneProcess {
  explicit OneProcess(const weft::DeviceMesh& mesh) : mesh(mesh) {
    weft::materialize(table, mesh);
    weft::materialize(head, mesh);
  }

  void compare_and_update(int step, const weft::DTensor& table_gradient, const weft::DTensor& head_gradient) {
    weft::cross_entropy(head(table(tokens_at(mesh, step))), tokens_at(mesh, step + 1)).mean().backward();
    for (const auto& [weight, theirs] : {std::pair{table.weight, table_gradient}, {head.weight, head_gradient}}) {
      const float error = weft::max(weft::abs(weight.grad() - theirs)).item();
      weft::check(error < 1e-5, "at step {}, a gradient differs from that of one process by {}.", step, error);
      weight.assign(weight.master() - kRule.lr * weight.grad());
      weight.zero_grad();
    }
  }

  weft::DeviceMesh mesh;
  weft::Embedding table{kVocabulary, kWidth, {.deviation = 1}};
  weft::Linear head{kWidth, kVocabulary};
};

const rpc::Function make_table("make_table", [](rpc::Worker& server) {
  return rpc::host(server,
                   std::make_shared<weft::Embedding>(kVocabulary, kWidth, weft::EmbeddingOptions{.deviation = 1}));
});

const rpc::Function train("train", [](rpc::Worker& trainer, const rpc::RemoteModule& table) {
  const weft::DeviceMesh& mesh = trainer.mesh();  // The trainers alone.
  weft::Linear head(kWidth, kVocabulary);
  weft::replicate(head);  // Or fully_shard(head, mesh).
  weft::materialize(head, mesh);
  weft::Optimizer head_optimizer(head, kRule, {.clip = INFINITY});
  const rpc::DistributedOptimizer table_optimizer({table}, kRule);
  OneProcess reference(trainer.own_mesh());

  float loss_value = 0;
  for (int step = 1; step <= kSteps; ++step) {
    // Each trainer looks up its part of the batch. Put together again, the rows are one tensor on the trainers' mesh.
    const weft::DTensor own_rows = table(rpc::to_local(trainer, tokens_at(mesh, step)));
    const weft::DTensor rows = rpc::from_local(own_rows, mesh, {weft::Shard{0}});
    const weft::DTensor loss = weft::cross_entropy(head(rows), tokens_at(mesh, step + 1)).mean();
    // This sums the head's gradient over the trainers, and leaves this trainer's share of the table's on the server.
    const rpc::Gradients gradients = rpc::backward(trainer, loss);

    const weft::DTensor shares = rpc::from_local(table.get_gradients(gradients).at("weight"), mesh, {weft::Partial{}});
    reference.compare_and_update(step, rpc::to_local(trainer, shares.redistribute(mesh, {weft::Replicate{}})),
                                 rpc::to_local(trainer, head.weight.grad()));

    table_optimizer.step(gradients);
    head_optimizer.step();
    loss_value = loss.item();  // As a collective, this also holds the next lookup until both updates are in.
    if (mesh.rank() == 0 && step % 5 == 0) fmt::print("step {:2}  loss {:.3f}\n", step, loss_value);
  }
  weft::check(loss_value < 1, "the loss should have fallen from 2.5 to under 1, but is {}.", loss_value);
});

void run(rpc::Worker& worker) {
  if (worker.role() != "master") return;
  const rpc::RemoteModule table = worker.remote("server", make_table);
  std::vector<rpc::Future<void>> runs;
  for (const std::string& trainer : worker.workers("trainer")) {
    runs.push_back(worker.rpc_async({trainer, std::chrono::hours(1)}, train, table));
  }
  rpc::wait_all(runs);
}

}  // namespace

int main() try {
  const rpc::Role trainers("trainer", weft::MeshShape{{"replicate", 2}});
  rpc::launch({trainers, rpc::Role("server").on_cpu(), {"master"}}, {make_table, train}, run);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
