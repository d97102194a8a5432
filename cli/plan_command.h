#pragma once

#include "weft/analysis/search.h"
#include "weft/cli/setup.h"

namespace weft::cli {

/// What `weft plan` takes besides the options of `train`.
struct PlanCommandOptions {
  bool json = false;
  std::optional<int> program;  ///< The rank whose instructions to print.

  std::vector<std::string> hardware;  ///< A preset, or the benchmarks' files.
  std::optional<int> devices_per_host;
  std::optional<double> memory;   ///< In GiB, for each device.
  std::optional<double> network;  ///< In GB/s, for each device.
  std::optional<double> tokens;   ///< How many to give the time for.

  int devices = 0;  ///< If positive, the size of the meshes to search.
  int top = 10;
  /// The options of `train` that were given, less those that a search chooses: each name, then its values.
  std::vector<std::vector<std::string>> typed;
};

/// `weft plan`.
void plan(TrainOptions train, const PlanCommandOptions& given);

/// For `list_meshes`.
JobShape shape_of_job(const RunSetup& setup);
/// The step of `setup` as its options have it.
Choice choice_of(const RunSetup& setup);
/// The step of `setup` for any choice, without its weights and data: for plans only.
std::function<Workload(const Choice&)> dry_workloads(RunSetup setup);
/// "--mesh dp=2 --micro-batch 4 --recompute block"
std::string options_for(const Choice& choice);

}  // namespace weft::cli
