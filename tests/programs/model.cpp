#include "tests/programs/model.h"

namespace weft::programs {

using namespace detail;

namespace {

/// "a.b.c" is "a.b" and "c".
std::pair<std::string, std::string> parent_and_name(const std::string& path) {
  const size_t dot = path.rfind('.');
  if (dot == std::string::npos) return {"", path};
  return {path.substr(0, dot), path.substr(dot + 1)};
}

}  // namespace

Tensors Block::forward(const DTensor& x, const Tensors& others) const {
  Tensors inputs{x};
  inputs.insert(inputs.end(), others.begin(), others.end());
  return model_.run_forward(function_, inputs);
}

Model::Model(const Program& program, DeviceMesh mesh, Parallelism parallelism)
    : program_(program), mesh_(std::move(mesh)), parallelism_(parallelism) {
  modules_[""] = std::make_unique<Block>(*this, 0);
  for (const Action& action : program.construction) action.apply(*this);
  if (parallelism == Parallelism::none) return;
  for (const Action& action : program.plan) {
    if (parallelism == Parallelism::all || !action.splits_stages) action.apply(*this);
  }
}

Loss Model::loss(const Batch& given) {
  batch = given;
  const Tensors outputs = run(program_.loss, {});
  return {outputs[0], outputs[1]};
}

void Model::adopt(const std::string& path, std::unique_ptr<Module> module) {
  const auto [parent, name] = parent_and_name(path);
  at<Block>(parent).adopt(name, *(modules_[path] = std::move(module)));
}

void Model::add_parameter(const std::string& name, const Parameter& parameter) {
  const auto [parent, own_name] = parent_and_name(name);
  at<Block>(parent).adopt(own_name, parameters[name] = parameter);
}

DeviceMesh Model::mesh(const Axes& axes) const {
  const DeviceMesh slice = mesh_.slice(axes.names);
  return axes.flattened ? slice.flatten("flat") : slice;
}

DTensor Model::redistribute(const DTensor& x, const Axes& axes, const std::vector<Placement>& placements) const {
  return parallelism_ == Parallelism::none ? x : x.redistribute(mesh(axes), placements);
}

Tensors Model::run(const Function& function, const Tensors& inputs) {
  std::map<int, DTensor> variables;
  const auto write = [&](const std::vector<int>& numbers, const Tensors& tensors) {
    for (size_t i = 0; i < numbers.size(); ++i) variables[numbers[i]] = tensors.at(i);
  };
  const auto read = [&](const std::vector<int>& numbers) {
    Tensors tensors;
    for (const int number : numbers) tensors.push_back(variables.at(number));
    return tensors;
  };

  write(function.inputs, inputs);
  for (const Statement& statement : function.statements) {
    write(statement.outputs, statement.run({*this, read(statement.inputs)}));
    for (const int number : statement.released) variables.erase(number);
  }
  return read(function.outputs);
}

}  // namespace weft::programs
