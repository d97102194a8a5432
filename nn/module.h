#pragma once

#include <algorithm>
#include <array>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <type_traits>
#include <vector>

#include "weft/dtensor/call_site.h"
#include "weft/nn/parameter.h"

namespace weft {

namespace detail {
class MicroBatchSchedule;
}  // namespace detail

template <class T>
struct Named {
  std::string name;
  T item;
};

/// Handles to live tensors, by name.
using StateDict = std::map<std::string, DTensor>;

/// A node in a tree of parameters. Models derive from Layer, which adds the call.
class Module {
 public:
  using Outputs = std::vector<DTensor>;
  using Forward = std::function<Outputs(const DTensor& input)>;
  /// Stands in for each call. It may change the input, change the outputs, and do work before and after.
  using Hook = std::function<Outputs(const DTensor& input, const Forward& forward)>;

  Module() = default;
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;
  virtual ~Module() = default;

  /// From the root, such as "layers.0.mlp"; empty for the root itself.
  std::string path() const;
  bool is_root() const { return parent_ == nullptr; }

  /// This module, named "", and all those below it, parents first.
  std::vector<Named<Module*>> named_modules();
  /// The one at a path below this module. It throws if there is none.
  Module& get_submodule(std::string_view path);
  /// Those of this module and below. A tied parameter is listed once, under its first name, unless `with_ties`.
  std::vector<Named<Parameter>> named_parameters(bool with_ties = false) const;
  /// Those registered with this module itself.
  std::vector<Parameter> own_parameters() const;
  /// The master weights, by the same names. See Parameter::master.
  StateDict state_dict() const;
  /// As on a Parameter, for all of them.
  void refresh() const;
  void freeze() const;
  /// While it is off, backward passes keep this rank's gradients unreduced and communicate nothing for them, as under
  /// PyTorch's `no_sync`. The next backward pass with it on reduces them all.
  void set_gradient_sync(bool sync) const;

  /// Constructs a T as a child of this module, which owns it. A hook can then call it. Like `add_parameter`, this is
  /// for extending a model from outside, before its parallel plan is applied.
  template <class T, class... Args>
  T& add_module(const std::string& name, Args&&... args) {
    const auto module = std::make_shared<T>(std::forward<Args>(args)...);
    register_modules({{name, *module}});
    owned_.push_back(module);
    return *module;
  }
  /// Makes `parameter` one of this module's own, and returns it.
  Parameter add_parameter(const std::string& name, const Parameter& parameter);

  /// Adds a hook around those that the module has, or inside them all.
  void add_hook(Hook hook) { hooks_.push_back(std::move(hook)); }
  void add_inner_hook(Hook hook) { hooks_.insert(hooks_.begin(), std::move(hook)); }
  bool has_hooks() const { return !hooks_.empty(); }

  /// On a root module: how a Trainer is to order its micro-batches. Null for one after the other.
  void set_schedule(std::shared_ptr<detail::MicroBatchSchedule> schedule) { schedule_ = std::move(schedule); }
  detail::MicroBatchSchedule* schedule() const { return schedule_.get(); }

  /// Runs `forward` as a call of this module: inside its hooks, and with its path on the instructions.
  Outputs call(const OpArgument& input, const Forward& forward) const;

 protected:
  /// Both take members of this object, in its constructor. A Parameter may be absent, or be assigned another later.
  void register_modules(std::initializer_list<Named<Module&>> modules);
  void register_parameters(std::initializer_list<Named<const Parameter&>> parameters);

  /// Throws unless the hooks have returned as many tensors as `forward` does.
  void check_output_count(size_t returned, size_t expected) const;

 private:
  Outputs call_within(size_t hooks, const DTensor& input, const Forward& forward) const;

  const Module* parent_ = nullptr;
  std::string name_;
  std::vector<Module*> children_;
  std::vector<Named<const Parameter*>> parameters_;
  std::vector<std::shared_ptr<const void>> owned_;  ///< What `add_module` and `add_parameter` have attached.
  std::vector<Hook> hooks_;
  std::shared_ptr<detail::MicroBatchSchedule> schedule_;
};

/// A module that can be called. `Self::forward` takes a DTensor and any further arguments, and returns a DTensor, or a
/// std::array or std::vector of them.
template <class Self>
class Layer : public Module {
 public:
  template <class... Rest>
  auto operator()(const OpArgument& input, const Rest&... rest) const {
    const auto& self = static_cast<const Self&>(*this);
    decltype(self.forward(input, rest...)) result;
    if constexpr (std::is_same_v<decltype(result), DTensor>) {
      const Outputs outputs = call(input, [&](const DTensor& x) { return Outputs{self.forward(x, rest...)}; });
      check_output_count(outputs.size(), 1);
      result = outputs[0];
    } else {
      const Outputs outputs = call(input, [&](const DTensor& x) {
        const auto tensors = self.forward(x, rest...);
        return Outputs(tensors.begin(), tensors.end());
      });
      if constexpr (requires { result.resize(0); }) result.resize(outputs.size());
      check_output_count(outputs.size(), result.size());
      std::ranges::copy(outputs, result.begin());
    }
    return result;
  }

 private:
  Layer() = default;
  friend Self;
};

/// Modules named "0", "1" and so on.
template <class T>
class ModuleList : public Module {
 public:
  template <class... Args>
  T& emplace_back(const Args&... args) {
    T& item = items_.emplace_back(args...);
    register_modules({{std::to_string(items_.size() - 1), item}});
    return item;
  }

  size_t size() const { return items_.size(); }
  T& operator[](size_t index) { return items_[index]; }
  const T& operator[](size_t index) const { return items_[index]; }
  auto begin() { return items_.begin(); }
  auto end() { return items_.end(); }
  auto begin() const { return items_.begin(); }
  auto end() const { return items_.end(); }

 private:
  std::deque<T> items_;
};

/// Whether a dotted path fits a pattern, in which `*` stands for any part of one name and `**` for any number of names.
bool path_matches(std::string_view pattern, std::string_view path);

namespace detail {
/// The first few of their paths, for an error about a pattern or a path that matches none.
std::string sample_paths(const std::vector<Named<Module*>>& modules);
}  // namespace detail

}  // namespace weft
