#pragma once

#include <functional>
#include <vector>

#include "weft/analysis/estimate.h"
#include "weft/nn/recompute.h"
#include "weft/pipeline/split.h"

namespace weft {

/// One way to run a step.
struct Choice {
  MeshShape mesh;
  int64_t batch = 0;        ///< Samples over all ranks. A long pipeline is judged by a part of its batch.
  int64_t micro_batch = 0;  ///< As in TrainerOptions.
  Recompute recompute = Recompute::none;
};

struct Candidate {
  Choice choice;
  size_t bytes = 0;    ///< Of the largest rank, with its allowances.
  double seconds = 0;  ///< An estimate for one step.
};

/// What decides whether the axes ep and cp can help a job. With the defaults, neither does.
struct JobShape {
  int64_t batch = INT32_MAX;
  int64_t seq = 1;
  int64_t experts = 0;  ///< In each sparse layer.
};

/// The meshes of `devices` ranks worth trying. Tensor and expert parallel stay within a host, and weights are
/// replicated only over whole hosts or without any FSDP. There is cp only where sequences are long, or too few to give
/// each data parallel rank one.
std::vector<MeshShape> list_meshes(int devices, int devices_per_host, const JobShape& job = {});

/// For each mesh and each recompute choice, the largest micro-batch that fits in the hardware's memory, fastest first.
/// Recompute is left out where it has nothing to gain, and so is a mesh that the workload refuses, unless it refuses
/// all. `schedule` is the one that the workload gives its pipelines.
std::vector<Candidate> search(const std::function<Workload(const Choice&)>& workload_for,
                              const std::vector<MeshShape>& meshes, int64_t batch, const Hardware& hardware,
                              PipelineSchedule schedule = PipelineSchedule::one_forward_one_backward);

}  // namespace weft
