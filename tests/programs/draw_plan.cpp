// Draws what is applied to a finished model: hooks, frozen weights and the parallel plan.

#include <algorithm>

#include "tests/programs/draw.h"

namespace weft::programs {

using namespace detail;

namespace {

std::string shown(const std::string& path) { return path.empty() ? "model" : path; }

/// The paths of all modules, with the root's last. Blocks come after their members.
std::vector<std::string> module_paths(const Builder& b) {
  std::vector<std::string> paths;
  paths.reserve(b.modules.size() + 1);
  for (const DrawnModule& module : b.modules) paths.push_back(module.path);
  paths.emplace_back();
  return paths;
}

void draw_hook(Builder& b, const std::string& path) {
  using Forward = const Module::Forward&;
  const bool inner = b.random.chance(0.3);
  const auto add_hook = [&](const std::string& text,
                            const std::function<Tensors(Model&, const DTensor&, Forward)>& hook) {
    b.program.construction.push_back(
        {fmt::format("{}.{}({})", shown(path), inner ? "add_inner_hook" : "add_hook", text), [=](Model& model) {
           const Module::Hook bound = [&model, hook](const DTensor& x, Forward forward) {
             return hook(model, x, forward);
           };
           inner ? model.at(path).add_inner_hook(bound) : model.at(path).add_hook(bound);
         }});
  };

  const int kind = b.random.between(0, 3);
  if (kind == 0) {
    add_hook("scales the first output", [](Model&, const DTensor& x, Forward forward) {
      Tensors outputs = forward(x);
      outputs[0] = outputs[0] * 0.75F;
      return outputs;
    });
  } else if (kind == 1 && !path.empty()) {  // A pipeline passes each cut once, so the root isn't called twice.
    add_hook("averages the first outputs of two calls", [](Model&, const DTensor& x, Forward forward) {
      Tensors outputs = forward(x);
      outputs[0] = (outputs[0] + forward(x)[0]) * 0.5F;
      return outputs;
    });
  } else {
    const int period = b.random.one_of({2, 3, 100});
    const bool input = b.random.chance(0.3);
    add_hook(fmt::format("keeps the {} where rank % {} == 0", input ? "input" : "first output", period),
             [=](Model& model, const DTensor& x, Forward forward) {
               Tensors outputs = forward(x);
               if (model.mesh().rank() % period == 0) model.kept[path] = input ? x : outputs[0];
               return outputs;
             });
  }
}

void draw_frozen(Builder& b) {
  const double rate = b.random.one_of({0.0, 0.0, 0.0, 0.2, 0.7});
  for (const DrawnParameter& parameter : b.parameters) {
    if (!parameter.may_freeze || !b.random.chance(rate)) continue;
    b.program.construction.push_back(
        {parameter.name + ".freeze()", [name = parameter.name](Model& model) { model.parameters.at(name).freeze(); }});
  }
}

std::string describe_style(const ParallelStyle& style) {
  if (const auto* colwise = style.target<ColwiseParallel>()) {
    return fmt::format("ColwiseParallel({}, {})", colwise->grain,
                       colwise->output ? describe(*colwise->output) : "unset");
  }
  if (const auto* rowwise = style.target<RowwiseParallel>()) {
    return fmt::format("RowwiseParallel({}, {})", rowwise->grain, describe(rowwise->output));
  }
  if (style.target<ExpertParallel>()) return "ExpertParallel";
  if (style.target<ExpertTensorParallel>()) return "ExpertTensorParallel";
  return fmt::format("SequenceParallel({})", style.target<SequenceParallel>()->dim);
}

std::optional<ParallelStyle> draw_any_style(Builder& b, const DrawnModule& module) {
  using enum DrawnModule::Kind;
  if (b.random.chance(0.35)) return std::nullopt;
  if (module.kind == experts) return b.random.chance(0.5) ? ParallelStyle(ExpertParallel{}) : ExpertTensorParallel{};
  if ((module.kind != linear && module.kind != embedding) || b.random.chance(0.1)) {
    return SequenceParallel{module.kind == embedding ? 0 : b.random.one_of({0, 0, 0, 1})};
  }
  const int64_t grain = b.random.one_of({0, 0, 0, 1, 2, 3});
  if (b.random.chance(0.5)) return RowwiseParallel{grain, b.draw_placement({})};
  return ColwiseParallel{grain, b.random.chance(0.3) ? std::optional(b.draw_placement({})) : std::nullopt};
}

/// Megatron's plan, with or without sequence parallelism.
std::optional<ParallelStyle> usual_style(const DrawnModule& module, bool sequence_parallel) {
  std::optional<ParallelStyle> style = module.usual_style;
  if (!style || (!sequence_parallel && style->target<SequenceParallel>())) return std::nullopt;
  if (auto* rowwise = style->target<RowwiseParallel>(); rowwise && sequence_parallel) rowwise->output = Shard{0};
  return style;
}

/// How a style shards a module's weight, if it does.
std::optional<Shard> weight_shard(const DrawnModule& module, const ParallelStyle& style) {
  const int output_dim = module.kind == DrawnModule::Kind::linear ? 0 : 1;
  if (const auto* colwise = style.target<ColwiseParallel>()) return Shard{output_dim, colwise->grain};
  if (const auto* rowwise = style.target<RowwiseParallel>()) return Shard{1 - output_dim, rowwise->grain};
  return std::nullopt;
}

void draw_styles(Builder& b, const std::string& axis) {
  const bool usual = b.random.chance(0.55), sequence_parallel = b.random.chance(0.65);
  std::map<std::string, Shard> shards;
  for (const DrawnModule& module : b.modules) {
    const auto style = usual ? usual_style(module, sequence_parallel) : draw_any_style(b, module);
    if (!style) continue;
    // Tied weights need styles that agree.
    const std::optional<Shard> shard = weight_shard(module, *style);
    if (shard && shards.try_emplace(module.weight, *shard).first->second != *shard) continue;
    b.program.plan.push_back(
        {fmt::format("parallelize_module(mesh[{}], {}: {})", axis, module.path, describe_style(*style)),
         [=, path = module.path](Model& model) {
           parallelize_module(model.root(), model.mesh()[axis], {{path, *style}});
         }});
  }
}

/// Splits the tokens where they enter the model, and now and then where they enter a block.
void draw_context_parallel(Builder& b, const std::string& axis) {
  for (const DrawnModule& module : b.modules) {
    const bool splits = module.kind == DrawnModule::Kind::embedding
                            ? !b.given_stacked_ids.contains(module.path)
                            : module.kind == DrawnModule::Kind::block && b.random.chance(0.3);
    if (!splits) continue;
    b.program.plan.push_back({fmt::format("parallelize_module(mesh[{}], {}: ContextParallel())", axis, module.path),
                              [=, path = module.path](Model& model) {
                                parallelize_module(model.root(), model.mesh()[axis], {{path, ContextParallel{}}});
                              }});
  }
}

/// One axis for FSDP, or two for HSDP or for FSDP over both.
Axes draw_unit_axes(Builder& b, const std::vector<std::string>& free_axes) {
  if (free_axes.size() < 2 || b.random.chance(0.5)) return {{b.random.one_of(free_axes)}};
  return {b.random.some_of(free_axes, 2), b.random.chance(0.3)};
}

void draw_units(Builder& b, const std::vector<std::string>& free_axes) {
  const Axes usual_axes = draw_unit_axes(b, free_axes);
  const double rate = b.random.one_of({0.0, 0.3, 0.3, 1.0});
  const std::vector<std::string> paths = b.random.chance(0.1) ? b.random.shuffled(module_paths(b)) : module_paths(b);
  for (const std::string& path : paths) {
    if (!b.random.chance(path.empty() ? 0.75 : rate)) continue;
    const Axes axes = b.random.chance(0.1) ? draw_unit_axes(b, free_axes) : usual_axes;
    const auto reshard = b.random.one_of<std::optional<bool>>({std::nullopt, std::nullopt, true, false});
    b.program.plan.push_back({fmt::format("fully_shard({}, {}, reshard_after_forward {})", shown(path), describe(axes),
                                          reshard ? fmt::to_string(*reshard) : "unset"),
                              [=](Model& model) { fully_shard(model.at(path), model.mesh(axes), {reshard}); }});
  }
}

void draw_buckets(Builder& b) {
  const int64_t bytes = b.random.one_of({1, 300, 25 << 20});
  b.program.plan.push_back(
      {fmt::format("replicate(model, {})", bytes), [=](Model& model) { replicate(model.root(), bytes); }});
}

/// For the calls whose place in the plan is free.
void insert_anywhere(Builder& b, Action action) {
  std::vector<Action>& plan = b.program.plan;
  plan.insert(plan.begin() + b.random.between(0, std::ssize(plan)), std::move(action));
}

void draw_recompute(Builder& b) {
  const double rate = b.random.one_of({0.0, 0.0, 0.2, 0.6});
  for (const std::string& path : module_paths(b)) {
    // A cut can't lie inside a recomputed module.
    if ((path.empty() && b.stages > 1) || !b.random.chance(rate)) continue;
    const bool cheap = b.random.chance(0.4);
    insert_anywhere(b, {fmt::format("recompute({}, {})", shown(path), cheap ? "cheap" : "block"),
                        [=](Model& model) { recompute(model.at(path), cheap ? Recompute::cheap : Recompute::block); }});
  }
}

void draw_stages(Builder& b) {
  const bool gpipe = b.random.chance(0.4);
  PipelineOptions options{.schedule = gpipe ? PipelineSchedule::gpipe : PipelineSchedule::one_forward_one_backward};
  if (b.section >= b.stages && b.random.chance(0.4)) {
    options.blocks = "section*";
  } else {
    for (int i = 1; i <= b.section; ++i) options.cuts.push_back(fmt::format("section{}", i));
    options.cuts = b.random.some_of(options.cuts, b.stages - 1);
    std::ranges::sort(options.cuts);
  }
  insert_anywhere(
      b, {fmt::format("split_stages(model, mesh[{}], blocks \"{}\", cuts {}, {})", b.pipeline_axis, options.blocks,
                      options.cuts, gpipe ? "gpipe" : "1f1b"),
          [options, axis = b.pipeline_axis](Model& model) { split_stages(model.root(), model.mesh()[axis], options); },
          /*splits_stages=*/true});
}

}  // namespace

void draw_plan(Builder& b) {
  const double hook_rate = b.random.one_of({0.0, 0.0, 0.1, 0.4});
  for (const std::string& path : module_paths(b)) {
    if (b.random.chance(hook_rate)) draw_hook(b, path);
  }
  draw_frozen(b);

  // Usually tensor parallelism has the axes that the batch leaves, but it may share one. FSDP may have any other.
  std::vector<std::string> free_axes;
  for (const std::string& axis : b.axes) {
    const bool splits_batch = std::ranges::count(b.program.batch_axes, axis) > 0;
    b.random.chance(splits_batch ? 0.1 : 0.65) ? draw_styles(b, axis) : free_axes.push_back(axis);
  }
  // Context parallelism shares its axes with FSDP.
  for (const std::string& axis : free_axes) {
    if (std::ranges::count(b.program.batch_axes, axis) == 0 && b.random.chance(0.8)) draw_context_parallel(b, axis);
  }
  if (!free_axes.empty() && b.random.chance(0.7)) draw_units(b, free_axes);
  if (b.random.chance(0.3)) draw_buckets(b);
  draw_recompute(b);
  if (!b.pipeline_axis.empty()) draw_stages(b);
}

}  // namespace weft::programs
