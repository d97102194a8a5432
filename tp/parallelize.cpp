#include "weft/tp/parallelize.h"

#include <map>

#include "weft/nn/layers.h"
#include "weft/nn/parameter_state.h"
#include "weft/runtime/error.h"
#include "weft/tp/linear.h"

namespace weft {

using namespace detail;

namespace {

/// Applies styles to one module.
struct Styler {
  Module& module;
  const DeviceMesh& mesh;

  void operator()(const ColwiseParallel& style) const {
    shard_weight("ColwiseParallel", 0, style.grain);
    if (auto* layer = dynamic_cast<Linear*>(&module)) {
      if (layer->bias) shard(layer->bias, {0, style.grain});
      layer->set_product({.run = column_parallel_linear, .joins = true});
    }
    if (style.output) place_output(*style.output);
  }

  void operator()(const RowwiseParallel& style) const {
    shard_weight("RowwiseParallel", 1, style.grain);
    auto* layer = dynamic_cast<Linear*>(&module);
    if (layer == nullptr) return place_output(style.output);
    const auto run = [mesh = mesh, style](const DTensor& x, const std::vector<LinearWeights>& projections,
                                          const LinearEpilogue& epilogue) {
      return std::vector{row_parallel_linear(x, projections[0], mesh, style.output, epilogue.residual)};
    };
    layer->set_product({.run = run, .joins = false});
  }

  void operator()(const SequenceParallel& style) const {
    module.add_hook([mesh = mesh, style](const DTensor& input, const Module::Forward& forward) {
      return forward(input.redistribute(input.layout().with(mesh, {Shard{style.dim}})));
    });
  }

  /// An Embedding's weight is the transpose of a Linear's: its rows are the inputs.
  void shard_weight(const char* style, int linear_dim, int64_t grain) const {
    if (const auto* layer = dynamic_cast<const Linear*>(&module)) return shard(layer->weight, {linear_dim, grain});
    if (const auto* table = dynamic_cast<const Embedding*>(&module))
      return shard(table->weight, {1 - linear_dim, grain});
    fail("parallelize_module: {} is for a Linear or an Embedding, and \"{}\" is neither; name the layers inside it.",
         style, module.path());
  }

  void shard(const Parameter& parameter, Shard placement) const {
    ParameterState& state = parameter.state();
    check(!state.materialized(),
          "parallelize_module: \"{}\" has its memory already; call parallelize_module before materialize.",
          module.path());
    check(!parameter.unit(),
          "parallelize_module: \"{}\" is in a data-parallel unit already; call parallelize_module first, then "
          "fully_shard.",
          module.path());
    const Layout layout = state.layout.with(mesh, {placement});
    check((state.layout.sharded() & axes_of(mesh)) == 0 || layout == state.layout,
          "parallelize_module: \"{}\" would be {}, but its weight is {} already. Tied weights need styles that agree: "
          "RowwiseParallel for an embedding and ColwiseParallel for its head.",
          module.path(), to_string(layout, mesh), to_string(state.layout, mesh));
    state.layout = state.compute_layout = layout;
  }

  void place_output(const Placement& placement) const {
    module.add_hook([mesh = mesh, placement](const DTensor& input, const Module::Forward& forward) {
      Module::Outputs outputs = forward(input);
      // A head that is fused with its loss has no logits to place.
      if (outputs[0].ndim() > 0) outputs[0] = outputs[0].redistribute(outputs[0].layout().with(mesh, {placement}));
      return outputs;
    });
  }
};

/// Some paths that a pattern might have meant.
std::string sample_paths(const std::vector<Named<Module*>>& modules) {
  constexpr size_t kMost = 16;
  std::string text;
  for (size_t i = 1; i < std::min(modules.size(), kMost + 1); ++i) text += (i > 1 ? ", " : "") + modules[i].name;
  return modules.size() > kMost + 1 ? text + ", ..." : text;
}

}  // namespace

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
  for (const auto& [index, entry] : matches) std::visit(Styler{*modules[index].item, mesh}, entry->second);
}

}  // namespace weft
