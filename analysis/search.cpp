#include "weft/analysis/search.h"

#include <algorithm>
#include <atomic>
#include <future>

#include "weft/mesh/axis_roles.h"
#include "weft/runtime/error.h"
#include "weft/runtime/host.h"

namespace weft {

using namespace detail;

namespace {

std::vector<int> divisors(int number) {
  std::vector<int> found;
  for (int divisor = 1; divisor <= number; ++divisor) {
    if (number % divisor == 0) found.push_back(divisor);
  }
  return found;
}

/// The choices for one mesh.
class MeshSearch {
 public:
  MeshSearch(const std::function<Workload(const Choice&)>& workload_for, const MeshShape& mesh, int64_t batch,
             const Hardware& hardware)
      : workload_for_(workload_for), mesh_(mesh), batch_(batch), hardware_(hardware) {}

  std::vector<Candidate> run() const {
    // A pipeline wants many micro-batches, so that its bubble is small.
    const int64_t most = ceil_div<int64_t>(share_, stages_ > 1 ? 4 * stages_ : 1);
    std::vector<Candidate> found;
    for (const Recompute recompute : {Recompute::none, Recompute::cheap, Recompute::block}) {
      const Trial smallest = attempt(1, recompute);
      if (smallest.memory.state() > hardware_.memory_bytes) break;
      if (!fits(smallest)) continue;
      found.push_back(grow(smallest, most));
      // Recompute pays only through a larger micro-batch, which a pipeline gains little from.
      if (found.back().choice.micro_batch == most || stages_ > 1) break;
    }
    return found;
  }

 private:
  struct Trial {
    Candidate candidate;
    MemoryUse memory;
  };

  bool fits(const Trial& trial) const { return trial.candidate.bytes <= hardware_.memory_bytes; }

  /// Guesses that activations grow with the micro-batch, and backs off until the guess fits.
  Candidate grow(const Trial& smallest, int64_t most) const {
    const size_t room = hardware_.memory_bytes - smallest.candidate.bytes;
    auto size = static_cast<int64_t>(std::min<size_t>(most, 1 + 2 * (room / (smallest.memory.activations + 1))));
    while ((size = evened_out(size)) > 1) {
      const Trial trial = attempt(size, smallest.candidate.choice.recompute);
      if (fits(trial)) return trial.candidate;
      const size_t each = (trial.candidate.bytes - smallest.candidate.bytes) / (size - 1) + 1;
      size = std::min(size - 1, static_cast<int64_t>(1 + room / each));
    }
    return smallest.candidate;
  }

  /// The smallest size that needs no more micro-batches than `size` does.
  int64_t evened_out(int64_t size) const { return ceil_div(share_, ceil_div(share_, size)); }

  Trial attempt(int64_t micro_batch, Recompute recompute) const {
    Choice choice{mesh_, batch_, micro_batch, recompute};
    // A pipeline's program grows with its micro-batches. Once it is full, each one more adds the slowest stage's time.
    if (stages_ > 1) choice.batch = std::min(batch_, (stages_ + 1) * micro_batch * data_ranks_);
    const Plan plan = plan_step(mesh_, workload_for_(choice), {{hardware_.device}});
    const Estimate estimate = estimate_step(plan, hardware_);
    const double left_out = static_cast<double>(batch_ - choice.batch) / static_cast<double>(choice.batch);
    choice.batch = batch_;
    return {{choice, plan.largest().bytes_with_allowances(), estimate.seconds() + left_out * estimate.busiest_stage},
            plan.largest().memory};
  }

  const std::function<Workload(const Choice&)>& workload_for_;
  const MeshShape& mesh_;
  int64_t batch_;
  const Hardware& hardware_;
  int stages_ = size_of_axis(mesh_, kPipelineAxis);
  int data_ranks_ = rank_count(data_axes(mesh_));
  int64_t share_ = ceil_div<int64_t>(batch_, data_ranks_);
};

}  // namespace

std::vector<MeshShape> list_meshes(int devices, int devices_per_host) {
  constexpr int kMostStages = 16;
  check(devices >= 1 && devices <= kMaxMeshRanks && devices_per_host >= 1,
        "list_meshes: it takes 1 to {} devices and at least 1 on a host, not {} and {}.", kMaxMeshRanks, devices,
        devices_per_host);
  const int hosts = ceil_div(devices, devices_per_host), per_host = std::min(devices, devices_per_host);
  std::vector<MeshShape> meshes;
  const auto add = [&](int pp, int replicate, int tp) {
    meshes.push_back(standard_mesh({{kPipelineAxis, pp},
                                    {kReplicaAxis, replicate},
                                    {kShardAxis, devices / pp / replicate / tp},
                                    {kTensorAxis, tp}}));
  };
  for (const int tp : divisors(per_host)) {
    if (devices % tp != 0) continue;
    add(1, 1, tp);
    for (const int outer : divisors(devices / tp)) {
      if (outer == 1) continue;
      if (outer == devices / tp || devices / outer % per_host == 0) add(1, outer, tp);
      if (outer <= std::clamp(hosts, 2, kMostStages)) add(outer, 1, tp);
    }
  }
  return meshes;
}

std::vector<Candidate> search(const std::function<Workload(const Choice&)>& workload_for,
                              const std::vector<MeshShape>& meshes, int64_t batch, const Hardware& hardware) {
  constexpr int kMostThreads = 8;
  check(batch >= 1 && !meshes.empty(), "search: it needs a mesh, and a batch of at least 1.");
  std::vector<std::vector<Candidate>> found(meshes.size());
  std::vector<std::string> refusals(meshes.size());
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < meshes.size(); i = next++) {
      try {
        found[i] = MeshSearch(workload_for, meshes[i], batch, hardware).run();
      } catch (const Error& error) {
        refusals[i] = error.what();
      }
    }
  };
  std::vector<std::future<void>> workers(std::min(available_cores(), kMostThreads));
  for (std::future<void>& worker : workers) worker = std::async(std::launch::async, work);
  for (std::future<void>& worker : workers) worker.get();
  check(std::ranges::any_of(refusals, &std::string::empty), "{}", refusals[0]);

  std::vector<Candidate> candidates;
  for (const std::vector<Candidate>& some : found) candidates.insert(candidates.end(), some.begin(), some.end());
  std::ranges::stable_sort(candidates, {}, &Candidate::seconds);
  return candidates;
}

}  // namespace weft
