#include "weft/models/parallelize.h"

#include "weft/fsdp/fully_shard.h"
#include "weft/fsdp/replicate.h"
#include "weft/mesh/axis_roles.h"
#include "weft/runtime/error.h"

namespace weft {

using namespace detail;

namespace {

std::vector<Module*> modules_matching(Module& model, const std::string& pattern) {
  std::vector<Module*> modules;
  for (const auto& [name, module] : model.named_modules()) {
    if (path_matches(pattern, name)) modules.push_back(module);
  }
  return modules;
}

void shard_by_block(LanguageModel& model, const ModelPlan& plan, const DeviceMesh& mesh, bool reshard_after_forward) {
  for (Module* embedding : modules_matching(model, plan.embedding)) {
    if (std::ranges::count(embedding->own_parameters(), model.lm_head.weight) > 0) continue;
    fully_shard(*embedding, mesh);
    fully_shard(model.lm_head, mesh, {.reshard_after_forward = false});
  }
  const std::vector<Module*> blocks = modules_matching(model, plan.blocks);
  // The last block's backward follows its forward too closely for a second gather to save any memory.
  for (Module* block : blocks) fully_shard(*block, mesh, {reshard_after_forward && block != blocks.back()});
  fully_shard(model, mesh);
}

}  // namespace

DeviceMesh data_mesh(const DeviceMesh& mesh) {
  std::vector<std::string> names;
  for (const MeshAxis& axis : data_axes(mesh.shape())) names.push_back(axis.name);
  return mesh.slice(names);
}

void parallelize_model(LanguageModel& model, const DeviceMesh& mesh, const ParallelizeOptions& options) {
  const ModelPlan plan = model.plan(mesh.shape());
  if (mesh.has_axis(kTensorAxis)) parallelize_module(model, mesh[kTensorAxis], plan.tensor_parallel);
  for (Module* block : modules_matching(model, plan.blocks)) recompute(*block, options.recompute);
  if (mesh.has_axis(kShardAxis)) {
    shard_by_block(model, plan, data_mesh(mesh), options.reshard_after_forward);
  } else {
    replicate(model);
  }
  check(options.cuts.empty() || mesh.has_axis(kPipelineAxis), "cuts need a pp axis, which the mesh {} lacks.",
        to_string(mesh.shape()));
  if (mesh.has_axis(kPipelineAxis)) {
    split_stages(model, mesh[kPipelineAxis],
                 {.blocks = plan.blocks, .cuts = options.cuts, .schedule = options.schedule});
  }
}

}  // namespace weft
