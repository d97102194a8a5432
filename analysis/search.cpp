#include "weft/analysis/search.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <set>

#include "weft/mesh/axis_roles.h"
#include "weft/mesh/coordinates.h"
#include "weft/runtime/error.h"
#include "weft/runtime/host.h"

namespace weft {

using namespace detail;

namespace {

/// The choices for one mesh. Of each pipeline stage it records only the first rank, which has the largest shards, and
/// only as many micro-batches as the question needs.
class MeshSearch {
 public:
  MeshSearch(const std::function<Workload(const Choice&)>& workload_for, const MeshShape& mesh, int64_t batch,
             const Hardware& hardware, PipelineSchedule schedule)
      : workload_for_(workload_for), mesh_(mesh), batch_(batch), hardware_(hardware), schedule_(schedule) {}

  std::vector<Candidate> run() {
    // A pipeline wants many micro-batches, so that its bubble is small.
    const int64_t most = ceil_div<int64_t>(share_, stages_ > 1 ? 4 * stages_ : 1);
    std::vector<Candidate> found;
    if (state_bytes() > hardware_.memory_bytes) return found;
    for (const Recompute recompute : {Recompute::none, Recompute::cheap, Recompute::block}) {
      std::optional<Trial> trial = largest_that_fits(recompute, most);
      while (trial && !watches_the_largest_stage(*trial)) trial = largest_that_fits(recompute, most);
      if (!trial) continue;
      const Estimate estimate = estimate_for(*trial);
      found.push_back({trial->choice, trial->bytes, estimate.seconds()});
      // Recompute pays only through a larger micro-batch, which hides more communication. A pipeline gains little.
      if (trial->choice.micro_batch == most || stages_ > 1 || estimate.communication < estimate.compute / 20) break;
    }
    return found;
  }

 private:
  struct Trial {
    Choice choice;
    size_t bytes = 0;        ///< Of the largest of the watched stages, with its allowances.
    size_t activations = 0;  ///< Of that stage.
    RankPlan first_stage;
    std::vector<RankPlan> stages;  ///< In a pipeline, each with one micro-batch.
  };

  bool fits(const Trial& trial) const { return trial.bytes <= hardware_.memory_bytes; }
  int64_t count_of(const Choice& choice) const { return ceil_div(share_, choice.micro_batch); }

  /// What rank 0 needs before it records anything.
  size_t state_bytes() const {
    const DeviceMesh dry = make_dry_mesh(mesh_, 0, {hardware_.device});
    size_t bytes = 0;
    run_workload(workload_for_({mesh_, batch_, 1}), dry,
                 [&](Trainer& /*trainer*/, const Batch& /*batch*/) { bytes = dry.device().allocated_bytes(); });
    return bytes + guess_allowances(dry, {}).total();
  }

  /// Guesses that activations grow with the micro-batch, and backs off until the guess fits.
  std::optional<Trial> largest_that_fits(Recompute recompute, int64_t most) const {
    Trial smallest = attempt(1, recompute);
    if (!fits(smallest)) return std::nullopt;
    const size_t room = hardware_.memory_bytes - smallest.bytes;
    auto size = static_cast<int64_t>(std::min<size_t>(most, 1 + room / (smallest.activations / 2 + 1)));
    while ((size = evened_out(size)) > 1) {
      Trial trial = attempt(size, recompute);
      if (fits(trial)) return trial;
      const size_t each = (trial.bytes - smallest.bytes) / (size - 1) + 1;
      size = std::min(size - 1, static_cast<int64_t>(1 + room / each));
    }
    return smallest;
  }

  /// The smallest size that needs no more micro-batches than `size` does.
  int64_t evened_out(int64_t size) const { return ceil_div(share_, ceil_div(share_, size)); }

  RankPlan record(Choice choice, int stage, int64_t micro_batches) const {
    choice.batch = std::min(batch_, micro_batches * choice.micro_batch * data_ranks_);
    std::vector<int> coordinates(mesh_.size());
    if (stage > 0) coordinates[axis_] = stage;
    return plan_rank_in_full(mesh_, rank_at(mesh_, coordinates), workload_for_(choice), {hardware_.device});
  }

  /// How many micro-batches a stage holds the activations of.
  int64_t in_flight(const Choice& choice, int stage) const {
    return schedule_ == PipelineSchedule::gpipe ? count_of(choice)
                                                : std::min<int64_t>(count_of(choice), stages_ - stage);
  }
  /// Enough micro-batches to show a stage at its fullest, unless it holds them all.
  int64_t depth_for(const Choice& choice, int stage) const {
    return stages_ == 1 ? count_of(choice) : std::min<int64_t>(count_of(choice), stages_ - stage + 1);
  }

  Trial attempt(int64_t micro_batch, Recompute recompute) const {
    Trial trial{{mesh_, batch_, micro_batch, recompute}};
    for (const int stage : watched_) {
      if (fits(trial)) measure(trial, stage);
    }
    return trial;
  }

  void measure(Trial& trial, int stage) const {
    const int64_t depth = depth_for(trial.choice, stage);
    RankPlan plan = record(trial.choice, stage, depth);
    size_t beyond = 0;
    if (const int64_t more = in_flight(trial.choice, stage) - depth; more > 0) {
      const size_t shallower = record(trial.choice, stage, depth - 1).memory.total();
      beyond = more * (plan.memory.total() - std::min(shallower, plan.memory.total()));
    }
    if (plan.bytes_with_allowances() + beyond > trial.bytes) {
      trial.bytes = plan.bytes_with_allowances() + beyond;
      trial.activations = plan.memory.activations + beyond;
    }
    if (stage == 0) trial.first_stage = std::move(plan);
  }

  /// The first stage holds most micro-batches, but another may have more layers, or the logits. This records one
  /// micro-batch of each, and from then on watches those that look largest. Returns whether the trial still fits.
  bool watches_the_largest_stage(Trial& trial) {
    if (stages_ == 1) return true;
    std::vector<size_t> guesses;
    for (int stage = 0; stage < stages_; ++stage) {
      const RankPlan& plan = trial.stages.emplace_back(record(trial.choice, stage, 1));
      guesses.push_back(plan.bytes_with_allowances() + (in_flight(trial.choice, stage) - 1) * plan.memory.activations);
    }
    // The guesses are too high for all but the last stage, so it is looked at whenever it comes near.
    if (guesses.back() > trial.bytes / 10 * 9 && watched_.insert(stages_ - 1).second) measure(trial, stages_ - 1);
    const auto largest = static_cast<int>(std::ranges::max_element(guesses) - guesses.begin());
    if (watched_.insert(largest).second) measure(trial, largest);
    return fits(trial);
  }

  Estimate estimate_for(const Trial& trial) const {
    Plan plan{mesh_, hardware_.device, stages_ == 1 ? std::vector{trial.first_stage} : trial.stages};
    for (int rank = 0; rank < rank_count(mesh_); ++rank)
      plan.recording_of.push_back(stages_ == 1 ? 0 : coordinates_of(mesh_, rank)[axis_]);
    Estimate estimate = estimate_step(plan, hardware_);
    const int64_t later = depth_for(trial.choice, 0) - 1;
    if (stages_ == 1 || later == 0) return estimate;

    // A further micro-batch takes less than the first, by what is done only once or is hidden behind the next.
    const double first = busy_seconds(mesh_, trial.stages[0], hardware_);
    const double next = (busy_seconds(mesh_, trial.first_stage, hardware_) - first) / static_cast<double>(later);
    const double further = static_cast<double>(share_) / static_cast<double>(trial.choice.micro_batch) - 1;
    const double forward_share = trial.choice.recompute == Recompute::block ? 1.0 / 4 : 1.0 / 3;
    // The slowest stage sets the pace. While the later stages have the first micro-batch it runs other forward passes,
    // and while they have the last it runs other backward passes. The estimate so far counts that wait once, in full.
    double added = 0, downstream = 0;
    for (int stage = stages_ - 1; stage >= 0; --stage) {
      const double each = busy_seconds(mesh_, trial.stages[stage], hardware_) - (first - next);
      const double ahead = each * static_cast<double>(in_flight(trial.choice, stage) - 1);
      const double idle = schedule_ == PipelineSchedule::gpipe
                              ? downstream
                              : std::max(0.0, downstream - forward_share * ahead) +
                                    std::max(0.0, downstream - (1 - forward_share) * ahead);
      added = std::max(added, further * each + idle - downstream);
      downstream += each;
    }
    estimate.compute += added;
    return estimate;
  }

  const std::function<Workload(const Choice&)>& workload_for_;
  const MeshShape& mesh_;
  int64_t batch_;
  const Hardware& hardware_;
  PipelineSchedule schedule_;
  size_t axis_ = std::ranges::find(mesh_, kPipelineAxis, &MeshAxis::name) - mesh_.begin();
  int stages_ = axis_ < mesh_.size() ? mesh_[axis_].size : 1;
  int data_ranks_ = rank_count(data_axes(mesh_));
  int64_t share_ = ceil_div<int64_t>(batch_, data_ranks_);
  std::set<int> watched_{0};  ///< The stages whose memory a trial measures.
};

}  // namespace

std::vector<Candidate> search(const std::function<Workload(const Choice&)>& workload_for,
                              const std::vector<MeshShape>& meshes, int64_t batch, const Hardware& hardware,
                              PipelineSchedule schedule) {
  constexpr int kMostThreads = 8;
  check(batch >= 1 && !meshes.empty(), "search: it needs a mesh, and a batch of at least 1.");
  std::vector<std::vector<Candidate>> found(meshes.size());
  std::vector<std::string> refusals(meshes.size());
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < meshes.size(); i = next++) {
      try {
        found[i] = MeshSearch(workload_for, meshes[i], batch, hardware, schedule).run();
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
