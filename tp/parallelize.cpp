#include "weft/tp/parallelize.h"

#include <map>

#include "weft/nn/experts.h"
#include "weft/runtime/error.h"
#include "weft/tp/linear.h"

namespace weft {

using namespace detail;

namespace {

/// The table of a module that is no Linear. It is the transpose of a Linear's weight: its rows are the inputs.
const Parameter& table_of(const Module& module, const char* style) {
  const auto* table = dynamic_cast<const Embedding*>(&module);
  if (table == nullptr)
    fail("{} is for a Linear or an Embedding, and this is neither; name the layers inside it.", style);
  return table->weight;
}

/// Splits the matrices of gate and up on one dimension, and those of down on another.
void shard_experts(Module& module, const DeviceMesh& mesh, const char* style, int dim, int down_dim) {
  const std::vector<Experts*> found = experts_in(module);
  check(!found.empty(), "{} is for Experts or a module that has some, and this has none.", style);
  for (const Experts* experts : found) {
    experts->gate_proj.shard(mesh, {dim, 1});
    experts->up_proj.shard(mesh, {dim, 1});
    experts->down_proj.shard(mesh, {down_dim, 1});
  }
}

void place_output(Module& module, const DeviceMesh& mesh, const Placement& placement) {
  module.add_hook([mesh, placement](const DTensor& input, const Module::Forward& forward) {
    Module::Outputs outputs = forward(input);
    // A head that is fused with its loss has no logits to place.
    if (outputs[0].ndim() > 0) outputs[0] = outputs[0].redistribute(outputs[0].layout().with(mesh, {placement}));
    return outputs;
  });
}

}  // namespace

void ColwiseParallel::operator()(Module& module, const DeviceMesh& mesh) const {
  if (auto* layer = dynamic_cast<Linear*>(&module)) {
    for (const Parameter& parameter : {layer->weight, layer->bias, layer->lora_b}) {
      if (parameter) parameter.shard(mesh, {0, grain});
    }
    layer->set_product({.run = column_parallel_linear, .joins = true});
  } else {
    table_of(module, "ColwiseParallel").shard(mesh, {1, grain});
  }
  if (output) place_output(module, mesh, *output);
}

void RowwiseParallel::operator()(Module& module, const DeviceMesh& mesh) const {
  auto* layer = dynamic_cast<Linear*>(&module);
  if (layer == nullptr) {
    table_of(module, "RowwiseParallel").shard(mesh, {0, grain});
    return place_output(module, mesh, output);
  }
  layer->weight.shard(mesh, {1, grain});
  if (layer->lora_a) layer->lora_a.shard(mesh, {1, grain});
  const auto run = [mesh, output = output](const DTensor& x, const std::vector<LinearWeights>& projections,
                                           const LinearEpilogue& epilogue) {
    return std::vector{row_parallel_linear(x, projections[0], mesh, output, epilogue.residual)};
  };
  layer->set_product({.run = run, .joins = false});
}

void SequenceParallel::operator()(Module& module, const DeviceMesh& mesh) const {
  module.add_hook([mesh, dim = dim](const DTensor& input, const Module::Forward& forward) {
    return forward(input.redistribute(input.layout().with(mesh, {Shard{dim}})));
  });
}

void ContextParallel::operator()(Module& module, const DeviceMesh& mesh) const {
  module.add_hook([&module, mesh](const DTensor& input, const Module::Forward& forward) {
    // Once samples and positions are separate dimensions, no split of one survives their merging for attention.
    check(input.ndim() == (input.dtype() == DType::i32 ? 1U : 2U),
          "ContextParallel: \"{}\" was called with {} {}, but needs ids as [tokens] or features as [tokens, features]; "
          "merge the batch with the sequence first, as in embedding(flatten(ids)).",
          module.path(), name_of(input.dtype()), to_string(input.shape()));
    return forward(input.redistribute(input.layout().with(mesh, {Shard{0}})));
  });
}

void ExpertParallel::operator()(Module& module, const DeviceMesh& mesh) const {
  shard_experts(module, mesh, "ExpertParallel", 0, 0);
}

void ExpertTensorParallel::operator()(Module& module, const DeviceMesh& mesh) const {
  shard_experts(module, mesh, "ExpertTensorParallel", 1, 2);
}

void parallelize_module(Module& module, const DeviceMesh& mesh, const ParallelPlan& plan) {
  check(mesh.ndim() == 1, "parallelize_module: the mesh {} has {} axes; give it one, as in mesh[\"tp\"].",
        to_string(mesh.shape()), mesh.ndim());
  const std::vector<Named<Module*>> modules = module.named_modules();
  std::map<size_t, const ParallelPlan::value_type*> matches;
  for (const auto& entry : plan) {
    const size_t before = matches.size();
    for (size_t i = 0; i < modules.size(); ++i) {
      if (!path_matches(entry.first, modules[i].name)) continue;
      const auto [match, is_new] = matches.emplace(i, &entry);
      check(is_new, "parallelize_module: \"{}\" matches both \"{}\" and \"{}\"; give it one style.", modules[i].name,
            match->second->first, entry.first);
    }
    check(matches.size() > before, "parallelize_module: \"{}\" matches no module. The modules are: {}.", entry.first,
          sample_paths(modules));
  }
  for (const auto& [index, entry] : matches) {
    check(entry->second != nullptr, "parallelize_module: the style of \"{}\" is an empty function.", entry->first);
    try {
      entry->second(*modules[index].item, mesh);
    } catch (const Error& error) {
      fail("parallelize_module: for \"{}\", {}", modules[index].item->path(), error.what());
    }
  }
}

}  // namespace weft
