#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "weft/weft.h"

// A drawn program: a model, a loss, a parallel plan and a few steps. Each part holds both its text, for the listing,
// and the function that does it. The functions keep no state, so all ranks can share one Program.

namespace weft::programs {

using namespace detail;

class Model;
using Tensors = std::vector<DTensor>;

/// What a statement is given when it runs.
struct Arguments {
  Model& model;
  Tensors tensors;

  const DTensor& operator[](size_t index) const { return tensors[index]; }
};

/// One line of a function. Variables are known by number.
struct Statement {
  std::string text;  ///< "$0" stands for the first input, and so on.
  std::vector<int> inputs;
  std::vector<int> outputs;
  std::function<Tensors(const Arguments&)> run;
  std::vector<int> released;  ///< The variables whose handles go after this line, as temporaries do.
};

/// A module's forward, or the loss function.
struct Function {
  std::string name;
  std::vector<int> inputs;
  std::vector<Statement> statements;
  std::vector<int> outputs;
};

/// One line of setting a model up.
struct Action {
  std::string text;
  std::function<void(Model&)> apply;
  bool splits_stages = false;
};

struct Step {
  enum class Kind {
    train,
    evaluate,
    backward,  ///< An eager backward pass whose gradients are read, and which no update follows.
  };

  Kind kind = Kind::train;
  int64_t samples = 0;
  std::vector<int32_t> tokens;   ///< [samples, seq]
  std::vector<int32_t> targets;  ///< [samples, seq]
  std::string freeze;            ///< A parameter to freeze first, if not empty.
};

struct Program {
  uint64_t seed = 0;
  MeshShape mesh;
  bool on_processes = false;
  std::vector<std::string> batch_axes;  ///< In the order in which they split the samples.
  Shard batch_placement = kBySample;
  int64_t seq = 0;

  std::vector<Action> construction;  ///< What defines the model: its modules, ties, hooks and frozen weights.
  std::vector<Action> plan;          ///< What must not change the result: styles, units, recompute and stages.
  std::vector<Function> forwards;
  Function loss;  ///< Returns a sum and a count.

  Sgd rule;
  TrainerOptions options;
  std::vector<Step> steps;
};

/// The program as text that is close to the C++ that a user would write.
std::string listing(const Program& program);

}  // namespace weft::programs
