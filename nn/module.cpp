#include "weft/nn/module.h"

#include <fnmatch.h>

#include <unordered_set>

#include "weft/nn/parameter_state.h"
#include "weft/runtime/error.h"

namespace weft {

using namespace detail;

namespace {

std::string join_path(const std::string& head, const std::string& tail) {
  return head.empty() || tail.empty() ? head + tail : head + '.' + tail;
}

/// "a.b.c" as "a" and "b.c".
std::pair<std::string, std::string_view> split_first_name(std::string_view path) {
  const size_t dot = path.find('.');
  return {std::string(path.substr(0, dot)), dot == std::string_view::npos ? "" : path.substr(dot + 1)};
}

}  // namespace

std::string Module::path() const { return parent_ ? join_path(parent_->path(), name_) : ""; }

std::vector<Named<Module*>> Module::named_modules() {
  std::vector<Named<Module*>> modules{{"", this}};
  for (Module* child : children_) {
    for (const auto& [name, module] : child->named_modules())
      modules.push_back({join_path(child->name_, name), module});
  }
  return modules;
}

Module& Module::get_submodule(std::string_view path) {
  const std::vector<Named<Module*>> modules = named_modules();
  const auto found = std::ranges::find(modules, path, &Named<Module*>::name);
  if (found == modules.end())
    fail("get_submodule: there is no module \"{}\". The modules are: {}.", path, sample_paths(modules));
  return *found->item;
}

std::vector<Named<Parameter>> Module::named_parameters(bool with_ties) const {
  std::vector<Named<Parameter>> parameters;
  std::unordered_set<const ParameterState*> seen;
  const auto add = [&](std::string name, const Parameter& parameter) {
    if (parameter && (seen.insert(&parameter.state()).second || with_ties))
      parameters.push_back({std::move(name), parameter});
  };
  for (const auto& [name, parameter] : parameters_) add(name, *parameter);
  for (const Module* child : children_) {
    for (const auto& [name, parameter] : child->named_parameters(true)) add(join_path(child->name_, name), parameter);
  }
  return parameters;
}

std::vector<Parameter> Module::own_parameters() const {
  std::vector<Parameter> present;
  for (const auto& [name, parameter] : parameters_) {
    if (*parameter) present.push_back(*parameter);
  }
  return present;
}

StateDict Module::state_dict() const {
  StateDict state;
  for (const auto& [name, parameter] : named_parameters()) state[name] = parameter.master();
  return state;
}

void Module::refresh() const {
  for (const auto& [name, parameter] : named_parameters()) parameter.refresh();
}

void Module::freeze() const {
  for (const auto& [name, parameter] : named_parameters()) parameter.freeze();
}

void Module::set_gradient_sync(bool sync) const {
  for (const auto& [name, parameter] : parameters_) {
    if (*parameter) parameter->state().syncs_gradient = sync;
  }
  for (const Module* child : children_) child->set_gradient_sync(sync);
}

Parameter Module::add_parameter(const std::string& name, const Parameter& parameter) {
  check(static_cast<bool>(parameter), "add_parameter: \"{}\" is absent; give it a shape.", join_path(path(), name));
  const auto owned = std::make_shared<Parameter>(parameter);
  register_parameters({{name, *owned}});
  owned_.push_back(owned);
  return parameter;
}

void Module::register_modules(std::initializer_list<Named<Module&>> modules) {
  for (const auto& [name, module] : modules) {
    check(module.parent_ == nullptr, "register_modules: \"{}\" is registered already, as \"{}\".", name, module.path());
    check(std::ranges::count(children_, name, &Module::name_) == 0, "register_modules: two modules are named \"{}\".",
          name);
    module.parent_ = this;
    module.name_ = name;
    children_.push_back(&module);
  }
}

void Module::register_parameters(std::initializer_list<Named<const Parameter&>> parameters) {
  for (const auto& [name, parameter] : parameters) {
    check(std::ranges::count(parameters_, name, &Named<const Parameter*>::name) == 0,
          "register_parameters: two parameters are named \"{}\".", name);
    parameters_.push_back({name, &parameter});
  }
}

Module::Outputs Module::call(const OpArgument& input, const Forward& forward) const {
  if (!input) {
    fail("\"{}\" was called with a null DTensor, at {}:{}.", path(), input.source.file_name(), input.source.line());
  }
  Recorder& recorder = input.mesh().device().recorder();
  const ContextGuard context(recorder, path(), input.source);
  try {
    return call_within(hooks_.size(), input, forward);
  } catch (const Error&) {
    rethrow_at(recorder.context());
  }
}

void Module::check_output_count(size_t returned, size_t expected) const {
  if (returned == expected) return;
  fail("a hook of \"{}\" returned {} tensors, but the module's forward returns {}.", path(), returned, expected);
}

Module::Outputs Module::call_within(size_t hooks, const DTensor& input, const Forward& forward) const {
  if (hooks == 0) return forward(input);
  return hooks_[hooks - 1](input, [&](const DTensor& x) { return call_within(hooks - 1, x, forward); });
}

bool path_matches(std::string_view pattern, std::string_view path) {
  if (pattern.empty()) return path.empty();
  const auto [wanted, pattern_rest] = split_first_name(pattern);
  const auto [name, path_rest] = split_first_name(path);
  if (wanted == "**") return path_matches(pattern_rest, path) || (!path.empty() && path_matches(pattern, path_rest));
  return !path.empty() && fnmatch(wanted.c_str(), name.c_str(), 0) == 0 && path_matches(pattern_rest, path_rest);
}

std::string detail::sample_paths(const std::vector<Named<Module*>>& modules) {
  constexpr size_t kMost = 16;
  std::string text;
  size_t listed = 0;
  for (const auto& [name, module] : modules) {
    if (name.empty()) continue;
    if (++listed > kMost) return text + ", ...";
    text += (listed > 1 ? ", " : "") + name;
  }
  return text;
}

}  // namespace weft
