#pragma once

#include <memory>
#include <string>
#include <vector>

#include "weft/nn/parameter.h"

namespace weft {

class Recipe;

/// Parameters that travel together: one collective takes them from how they are stored to how ops use them, and one
/// takes their gradients back. It is a single entry on the tape, made before any op uses them, so it runs after
/// their last use in backward. FSDP's units and DDP's buckets are these; any other parameter has one to itself.
class ParameterUnit : public std::enable_shared_from_this<ParameterUnit> {
 public:
  /// Makes a unit of `parameters`, none of which may have one yet. `name` labels its collectives.
  static std::shared_ptr<ParameterUnit> create(std::string name, std::vector<Parameter> parameters);

  size_t size() const { return members_.size(); }
  /// For a member that only other pipeline stages use.
  void remove(const ParameterState& member);

  /// Emits the gather, unless the values are at hand and up to date.
  void gather();
  /// Frees the gathered values. An op that has saved one for backward gets it gathered again.
  void reshard();

  DTensor value(const ParameterState& member);

 private:
  using Members = std::vector<std::shared_ptr<ParameterState>>;

  std::shared_ptr<Node> make_node();

  std::string name_;
  Members members_;  ///< Matrices first, so that neighbouring weights stay neighbours, and so do their biases.
  uint64_t epoch_ = 0;
  std::vector<DTensor> values_;
  std::shared_ptr<Recipe> recipe_;
  std::weak_ptr<Node> node_;
};

}  // namespace weft
