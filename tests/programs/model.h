#pragma once

#include <map>
#include <memory>
#include <string>

#include "tests/programs/program.h"

namespace weft::programs {

/// A module whose members and forward were drawn.
class Block : public Layer<Block> {
 public:
  /// `function` is an index into Program::forwards. A block that only holds a parameter is never called.
  Block(Model& model, size_t function) : model_(model), function_(function) {}

  Tensors forward(const DTensor& x, const Tensors& others) const;

  void adopt(const std::string& name, Module& module) { register_modules({{name, module}}); }
  void adopt(const std::string& name, const Parameter& parameter) { register_parameters({{name, parameter}}); }

 private:
  Model& model_;
  size_t function_;
};

/// Some axes of the mesh, in order, which may be flattened into one.
struct Axes {
  std::vector<std::string> names;
  bool flattened = false;
};

/// How much of its parallel plan a program runs with.
enum class Parallelism {
  none,  ///< Redistributions do nothing either.
  all_but_stages,
  all,
};

/// One rank's instance of a program's modules. They are known by path, and the root's is empty.
class Model {
 public:
  Model(const Program& program, DeviceMesh mesh, Parallelism parallelism);

  Loss loss(const Batch& given);
  Tensors run_forward(size_t function, const Tensors& inputs) { return run(program_.forwards[function], inputs); }

  template <class T = Module>
  T& at(const std::string& path) {
    return dynamic_cast<T&>(*modules_.at(path));
  }
  Block& root() { return at<Block>(""); }

  /// Makes a module, and registers it with the block that its path names as its parent.
  template <class T, class... Args>
  T& add(const std::string& path, Args&&... arguments) {
    adopt(path, std::make_unique<T>(std::forward<Args>(arguments)...));
    return at<T>(path);
  }
  /// The same for a parameter that belongs to no built-in layer.
  void add_parameter(const std::string& name, const Parameter& parameter);

  const DeviceMesh& mesh() const { return mesh_; }
  DeviceMesh mesh(const Axes& axes) const;
  DTensor redistribute(const DTensor& x, const Axes& axes, const std::vector<Placement>& placements) const;
  const Rope& rope(int64_t head_dim) { return ropes_.try_emplace(head_dim, head_dim, 100.0).first->second; }

  std::map<std::string, Parameter> parameters;  ///< By name. A tied weight has only its first.
  std::map<std::string, DTensor> kept;          ///< What hooks hold on to.
  Batch batch;                                  ///< The one that `loss` is working on.

 private:
  void adopt(const std::string& path, std::unique_ptr<Module> module);
  Tensors run(const Function& function, const Tensors& inputs);

  const Program& program_;
  DeviceMesh mesh_;
  Parallelism parallelism_;
  std::map<std::string, std::unique_ptr<Module>> modules_;
  std::map<int64_t, Rope> ropes_;
};

}  // namespace weft::programs
