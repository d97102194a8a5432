#include "weft/cli/advice.h"

#include <algorithm>
#include <bit>

#include "weft/cli/plan_command.h"
#include "weft/mesh/axis_roles.h"
#include "weft/runtime/bytes.h"

namespace weft::cli {

using namespace detail;

namespace {

constexpr size_t kMostAdvisedRanks = 4096;

/// The meshes that need the least memory: nothing is replicated. Pipelines of many devices take long to search, and
/// save little beside FSDP.
std::vector<MeshShape> lean_meshes(const RunSetup& setup, int devices, int devices_per_host) {
  std::vector<MeshShape> meshes = list_meshes(devices, devices_per_host, shape_of_job(setup));
  std::erase_if(meshes, [&](const MeshShape& mesh) {
    const auto has = [&](const char* axis) { return std::ranges::count(mesh, axis, &MeshAxis::name) > 0; };
    return has(kReplicaAxis) || (has(kPipelineAxis) && devices > devices_per_host);
  });
  return meshes;
}

/// A line for each of the fastest few options on these meshes; empty if none fits.
std::string options_that_fit(const RunSetup& setup, const Hardware& hardware, const std::vector<MeshShape>& meshes) {
  constexpr size_t kMostShown = 3;
  std::vector<Candidate> found;
  try {
    found = search(dry_workloads(setup), meshes, setup.options.batch, hardware, setup.options.pipeline);
  } catch (const Error&) {
    return {};  // Options such as --cuts suit only the mesh that they were given for.
  }
  std::string text;
  for (const auto& [choice, bytes, seconds] : std::span(found).first(std::min(kMostShown, found.size()))) {
    text += fmt::format("\n  {}    ({} for each rank)", options_for(choice), format_bytes(bytes));
  }
  return text;
}

std::string with_shorter_sequences(RunSetup setup, const Hardware& hardware) {
  constexpr int64_t kShortestWorthTraining = 256;
  while ((setup.options.seq /= 2) >= kShortestWorthTraining) {
    const std::vector<MeshShape> meshes = lean_meshes(setup, rank_count(setup.mesh), hardware.devices_per_host);
    const std::string options = options_that_fit(setup, hardware, meshes);
    if (!options.empty()) return fmt::format("\nWith --seq {}, these would fit:{}", setup.options.seq, options);
  }
  return {};
}

std::string with_more_devices(const RunSetup& setup, const Hardware& hardware, const MemoryUse& memory) {
  // More ranks share little but the state, so a few doublings past what that alone needs settle it.
  const size_t least =
      rank_count(setup.mesh) * std::max<size_t>(2, std::bit_ceil(memory.state() / hardware.memory_bytes + 1));
  for (size_t more = least; more <= std::min(8 * least, kMostAdvisedRanks); more *= 2) {
    const std::string options =
        options_that_fit(setup, hardware, lean_meshes(setup, static_cast<int>(more), hardware.devices_per_host));
    if (options.empty()) continue;
    return fmt::format("\nOn {} {} with {} free each, these would fit:{}", more,
                       hardware.device == DeviceKind::cuda ? "GPUs" : "ranks, over more hosts,",
                       format_bytes(hardware.memory_bytes), options);
  }
  return {};
}

}  // namespace

std::string advise(const RunSetup& setup, const Hardware& hardware, const MemoryUse& memory) {
  const bool state_fits = memory.state() < hardware.memory_bytes;
  const std::string state = format_bytes(memory.state());
  const std::string cause =
      state_fits ? fmt::format("Weights, gradients and optimizer state take {} for each rank, and a step {} more.",
                               state, format_bytes(memory.total() - memory.state()))
                 : fmt::format(
                       "Weights, gradients and optimizer state alone take {} for each rank, whatever --seq and "
                       "--batch are.",
                       state);

  std::string options = options_that_fit(setup, hardware, {setup.mesh});
  if (options.empty())
    options = options_that_fit(setup, hardware, lean_meshes(setup, rank_count(setup.mesh), hardware.devices_per_host));
  if (!options.empty()) return cause + "\nThese options would fit:" + options;

  options = with_more_devices(setup, hardware, memory) + (state_fits ? with_shorter_sequences(setup, hardware) : "");
  const bool found = !options.empty();
  if (!state_fits && !setup.tuning.adapter) options += "\nTo fine-tune, --lora 16 needs a small part of that state.";
  if (found) return cause + options;
  return fmt::format("{}{}\nUse {}a smaller model or more devices; `weft plan --devices N` lists what fits on N.",
                     cause, options, state_fits ? "a shorter --seq, " : "");
}

}  // namespace weft::cli
