// Reinforcement learning with actors and a learner. Each actor owns an environment, and calls the learner back for
// every action. The learner owns the policy, and trains it with REINFORCE.

#include <weft/nn/layers.h>
#include <weft/rpc/rpc.h>

#include <cstdio>
#include <random>

namespace {

namespace rpc = weft::rpc;

constexpr int kCells = 7, kGoal = 3, kMaxMoves = 4, kActors = 4;

class Learner {
 public:
  explicit Learner(const weft::DeviceMesh& mesh) : mesh_(mesh) {
    weft::materialize(policy_, mesh);
    optimizer_.emplace(policy_, weft::AdamW{.lr = 0.2, .weight_decay = 0});
  }

  /// Draws a move from the policy: 0 for left, and 1 for right.
  int select_action(int actor, int cell, float draw) {
    const int action = draw < weft::softmax(policy_(integers({cell}))).to_local().values()[0] ? 0 : 1;
    episodes_[actor].cells.push_back(cell);
    episodes_[actor].actions.push_back(action);
    return action;
  }

  /// Makes the actions of each episode more likely, in proportion to its reward less the baseline.
  void learn(const std::vector<float>& rewards, float baseline) {
    for (int actor = 0; actor < kActors; ++actor) {
      const auto [cells, actions] = std::exchange(episodes_[actor], {});
      const weft::Loss surprise = weft::cross_entropy(policy_(integers(cells)), integers(actions));
      (surprise.sum * (rewards[actor] - baseline)).backward();
    }
    optimizer_->step();
  }

 private:
  struct Episode {
    std::vector<int32_t> cells, actions;
  };

  weft::DTensor integers(const std::vector<int32_t>& values) const {
    const auto local = weft::Tensor::from_values(mesh_.device(), {std::ssize(values)}, values);
    return weft::DTensor::from_local(local, mesh_, {weft::Replicate{}});
  }

  weft::DeviceMesh mesh_;
  weft::Embedding policy_{kCells, 2};  // The logits of the two moves, for each cell.
  std::optional<weft::Optimizer> optimizer_;
  Episode episodes_[kActors];
};

const rpc::Function select_action("select_action", &Learner::select_action);

/// A corridor. An episode starts at one end, and is rewarded for reaching the goal in the middle.
struct Actor {
  float run_episode(const rpc::RRef<Learner>& learner) {
    int cell = random() % 2 == 0 ? 0 : kCells - 1;
    for (int move = 0; move < kMaxMoves && cell != kGoal; ++move) {
      const int action = learner.rpc_sync(select_action, index, cell, std::uniform_real_distribution<float>()(random));
      cell = std::clamp(cell + 2 * action - 1, 0, kCells - 1);
    }
    return cell == kGoal ? 1 : 0;
  }

  int index;
  std::mt19937 random;
};

const rpc::Function make_actor("make_actor",
                               [](rpc::Worker& worker) { return Actor{worker.index(), std::mt19937(worker.index())}; });
const rpc::Function run_episode("run_episode", &Actor::run_episode);

void train(rpc::Worker& worker) {
  if (worker.role() != "learner") return;  // The actors only serve.
  const auto learner = worker.make_rref<Learner>(worker.mesh());
  std::vector<rpc::RRef<Actor>> actors;
  for (const std::string& name : worker.workers("actor")) actors.push_back(worker.remote(name, make_actor));

  float average = 0;
  for (int round = 1; round <= 60; ++round) {
    std::vector<rpc::Future<float>> episodes;
    episodes.reserve(actors.size());
    for (const auto& actor : actors) episodes.push_back(actor.rpc_async(run_episode, learner));
    const std::vector<float> rewards = rpc::wait_all(episodes);  // The actors' calls are served in this wait.
    learner.local_value().learn(rewards, average);
    for (const float reward : rewards) average += 0.03F * (reward - average);
    if (round % 10 == 0) fmt::print("round {:2}  average reward {:.2f}\n", round, average);
  }
  weft::check(average > 0.8, "the average reward should have risen from 0.19 to over 0.8, but is {}.", average);
}

}  // namespace

int main() try {
  rpc::launch({{"learner"}, {"actor", kActors}}, {select_action, make_actor, run_episode}, train);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
