// Statements, variables and scopes. The layers are in builder_layers.cpp.

#include "tests/programs/builder.h"

#include <algorithm>
#include <set>

namespace weft::programs {

std::string describe(const Placement& placement) {
  if (const auto* shard = std::get_if<Shard>(&placement)) return fmt::format("Shard({}, {})", shard->dim, shard->grain);
  return std::holds_alternative<Partial>(placement) ? "Partial" : "Replicate";
}

std::string describe(const Axes& axes) {
  return fmt::format("mesh[{}]{}", fmt::join(axes.names, ", "), axes.flattened ? ".flatten()" : "");
}

Value Builder::new_variable(Value like) {
  like.id = variables_++;
  return like;
}

Values Builder::append(std::string text, const Values& inputs, Values outputs,
                       std::function<Tensors(const Arguments&)> run) {
  Statement statement{.text = std::move(text), .run = std::move(run)};
  for (const Value& input : inputs) statement.inputs.push_back(input.id);
  for (Value& output : outputs) {
    output = new_variable(output);
    statement.outputs.push_back(output.id);
  }
  scope.function.statements.push_back(std::move(statement));
  return outputs;
}

Values Builder::call_many(std::string text, Values inputs, Values outputs,
                          std::function<Tensors(const Arguments&)> run) {
  for (Value& input : inputs) {
    if (random.chance(redistribution_rate)) input = redistribute(input);
  }
  return append(std::move(text), inputs, std::move(outputs), std::move(run));
}

Value Builder::call(std::string text, Values inputs, Value output,
                    const std::function<DTensor(const Arguments&)>& run) {
  return call_many(std::move(text), std::move(inputs), {output},
                   [run](const Arguments& in) { return Tensors{run(in)}; })[0];
}

Placement Builder::draw_placement(Value x) {
  if (!x.integer && random.chance(0.15)) return Partial{};
  if (x.ndim == 0 || random.chance(0.4)) return Replicate{};
  return Shard{random.between(0, x.ndim - 1), random.one_of({0, 0, 0, 1, 2, 3})};
}

Value Builder::redistribute(Value x) {
  Axes on{random.some_of(axes, random.between(1, std::ssize(axes)))};
  on.flattened = on.names.size() > 1 && random.chance(0.15);
  std::vector<Placement> placements(on.flattened ? 1 : on.names.size());
  for (Placement& placement : placements) placement = draw_placement(x);
  return redistribute(x, on, placements);
}

Value Builder::redistribute(Value x, const Axes& on, const std::vector<Placement>& placements) {
  std::string text = "$0.redistribute(" + describe(on);
  for (const Placement& placement : placements) text += ", " + describe(placement);
  return append(text + ')', {x}, {x},
                [=](const Arguments& in) { return Tensors{in.model.redistribute(in[0], on, placements)}; })[0];
}

Value Builder::pick() { return random.chance(0.8) ? scope.pool.back() : random.one_of(scope.pool); }

Value Builder::pick(int64_t width) {
  Values fitting = scope.pool;
  std::erase_if(fitting, [&](Value value) { return value.width != width; });
  if (!fitting.empty()) return random.one_of(fitting);
  const Value x = pick();
  return call_layer(linear_layer(x.width, width), x);
}

int64_t Builder::draw_width() {
  return random.chance(0.6) ? usual_width : random.one_of({1, 2, 3, 4, 5, 6, 8, 12, 16});
}

void Builder::begin_block(const std::string& name, const Values& inputs) {
  // The block is registered before its members, as it begins to run before them.
  const std::string path = name.empty() ? "" : path_of(name);
  const size_t function = program.forwards.size();
  program.forwards.emplace_back();
  if (!path.empty()) {
    program.construction.push_back({path + " = Block", [=](Model& model) { model.add<Block>(path, model, function); }});
  }

  Scope inner{.path = path, .depth = scope.depth + 1, .function = {path.empty() ? "model" : path}};
  for (const Value& input : inputs) {
    inner.pool.push_back(new_variable(input));
    inner.function.inputs.push_back(inner.pool.back().id);
  }
  outer_.emplace_back(std::exchange(scope, std::move(inner)), function);
}

DrawnModule Builder::end_block(const Values& outputs) {
  DrawnModule block{.kind = DrawnModule::Kind::block, .path = scope.path};
  for (const Value& output : outputs) block.outputs.push_back(output.width);
  program.forwards[outer_.back().second] = end_function(outputs);
  scope = std::move(outer_.back().first);
  outer_.pop_back();
  return block;
}

Function Builder::end_function(const Values& outputs) {
  Function function = std::move(scope.function);
  for (const Value& output : outputs) function.outputs.push_back(output.id);

  const double release_rate = random.one_of({0.0, 0.5, 1.0});
  std::set<int> used_later(function.outputs.begin(), function.outputs.end());
  for (size_t i = function.statements.size(); i-- > 0;) {
    Statement& statement = function.statements[i];
    for (const int input : statement.inputs) {
      if (used_later.insert(input).second && random.chance(release_rate)) statement.released.push_back(input);
    }
  }
  return function;
}

}  // namespace weft::programs
