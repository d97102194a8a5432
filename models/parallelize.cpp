#include "weft/models/parallelize.h"

#include <fmt/ranges.h>

#include "weft/fsdp/fully_shard.h"
#include "weft/fsdp/replicate.h"
#include "weft/mesh/axis_roles.h"
#include "weft/nn/experts.h"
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

std::vector<std::string> names_of(const MeshShape& axes) {
  std::vector<std::string> names;
  for (const MeshAxis& axis : axes) names.push_back(axis.name);
  return names;
}

/// These axes of `mesh` as one, which is named like "dp,cp".
DeviceMesh as_one_axis(const DeviceMesh& mesh, const MeshShape& axes) {
  const std::vector<std::string> names = names_of(axes);
  return mesh.slice(names).flatten(fmt::format("{}", fmt::join(names, ",")));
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

/// Deals the experts out over ep. They become units of their own, since FSDP has one axis fewer for them.
void spread_experts(LanguageModel& model, const DeviceMesh& mesh, bool reshard_after_forward) {
  MeshShape axes = fsdp_axes(mesh.shape());
  std::erase_if(axes, [](const MeshAxis& axis) { return axis.name == kExpertAxis; });
  const std::vector<Experts*> all = experts_in(model);
  for (Experts* experts : all) {
    ExpertParallel{}(*experts, mesh[kExpertAxis]);
    fully_shard(*experts, as_one_axis(mesh, axes), {reshard_after_forward && experts != all.back()});
  }
}

}  // namespace

DeviceMesh data_mesh(const DeviceMesh& mesh) { return mesh.slice(names_of(data_axes(mesh.shape()))); }

void parallelize_model(LanguageModel& model, const DeviceMesh& mesh, const ParallelizeOptions& options) {
  const ModelPlan plan = model.plan(mesh.shape());
  if (mesh.has_axis(kTensorAxis)) parallelize_module(model, mesh[kTensorAxis], plan.tensor_parallel);
  if (mesh.has_axis(kContextAxis)) {
    const ParallelPlan by_default{{plan.embedding, ContextParallel{}}};
    parallelize_module(model, mesh[kContextAxis], plan.context_parallel.empty() ? by_default : plan.context_parallel);
  }
  for (Module* block : modules_matching(model, plan.blocks)) recompute(*block, options.recompute);
  if (mesh.has_axis(kExpertAxis)) spread_experts(model, mesh, options.reshard_after_forward);
  if (const MeshShape axes = fsdp_axes(mesh.shape()); !axes.empty()) {
    shard_by_block(model, plan, as_one_axis(mesh, axes), options.reshard_after_forward);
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
