#pragma once

#include <set>

#include <fmt/ranges.h>

#include "tests/programs/model.h"
#include "tests/programs/random.h"

namespace weft::programs {

/// A variable of the function that is being drawn.
struct Value {
  int64_t width = 0;  ///< The last extent. It is kept up only where a later statement needs it.
  int ndim = 2;
  bool integer = false;
  int id = -1;
};
using Values = std::vector<Value>;

/// A module that has been drawn.
struct DrawnModule {
  enum class Kind { linear, embedding, rms_norm, layer_norm, dropout, experts, block, holder };

  Kind kind;
  std::string path;
  std::vector<int64_t> inputs;   ///< Their widths.
  std::vector<int64_t> outputs;  ///< Their widths.
  std::string weight;            ///< Its name, which is another module's if they are tied.
  bool bias = false;
  std::optional<ParallelStyle> usual_style;  ///< What Megatron's plan would give it.
  bool begins_section = false;
};

struct DrawnParameter {
  std::string name;
  Shape shape;
  bool may_freeze = true;
};

/// The function that statements are being added to.
struct Scope {
  std::string path;  ///< Of the block that new modules are registered with.
  int depth = 0;
  Function function;
  Values pool;  ///< The [tokens, width] matrices that later statements may use.
};

/// Adds statements and modules to a program, and remembers what later draws can use again.
class Builder {
 public:
  explicit Builder(uint64_t seed) : random(seed) { program.seed = seed; }

  /// Adds a statement with results like `outputs`. Now and then it redistributes an input first.
  Values call_many(std::string text, Values inputs, Values outputs, std::function<Tensors(const Arguments&)> run);
  Value call(std::string text, Values inputs, Value output, const std::function<DTensor(const Arguments&)>& run);
  /// To any placements on any of the axes.
  Value redistribute(Value x);
  Value redistribute(Value x, const Axes& on, const std::vector<Placement>& placements);

  /// A matrix from the pool, most often the newest.
  Value pick();
  /// One of this width, which is projected from another if there is none.
  Value pick(int64_t width);
  int64_t draw_width();
  Placement draw_placement(Value x);

  // Each of these returns a new module, or now and then one that has been called before.
  DrawnModule linear_layer(int64_t in, int64_t out, std::optional<ParallelStyle> usual_style = {}, bool bias = true);
  DrawnModule embedding_layer(int64_t rows, int64_t width);
  DrawnModule norm_layer(int64_t width);
  DrawnModule dropout_layer();
  DrawnModule experts_layer(int64_t experts, int64_t features);
  /// Calls a layer that has one input and one output.
  Value call_layer(const DrawnModule& layer, Value x);
  /// The value of a parameter of this shape, which may be one that a layer uses too.
  Value parameter(const Shape& shape);

  /// Begins a block's forward, which takes copies of `inputs`. The scope is the block's until `end_block`.
  void begin_block(const std::string& name, const Values& inputs);
  DrawnModule end_block(const Values& outputs);
  /// Ends the function of the current scope, and decides when its variables' handles go.
  Function end_function(const Values& outputs);
  Value new_variable(Value like);
  std::string new_name(std::string_view stem) { return fmt::format("{}{}", stem, names_++); }

  Random random;
  Program program;
  Scope scope;
  std::vector<DrawnModule> modules;
  std::vector<DrawnParameter> parameters;
  std::set<std::string> given_stacked_ids;  ///< The embeddings whose ids are [samples, seq] in some call.

  std::vector<std::string> axes;  ///< All but the pipeline's.
  std::string pipeline_axis;      ///< Empty if there is none.
  int stages = 1;
  /// How many blocks there are at which a pipeline may be cut.
  int section = 0;
  int64_t vocabulary = 0;
  int64_t usual_width = 0;
  /// Whether a sample's loss may depend on other samples, which rules micro-batches out.
  bool couples_samples = false;
  /// Whether it keeps to what a Llama is made of, and plain arithmetic. The patterns that weft fuses are then denser.
  bool plain = false;
  double redistribution_rate = 0;

 private:
  Values append(std::string text, const Values& inputs, Values outputs, std::function<Tensors(const Arguments&)> run);
  std::string path_of(const std::string& name) const { return scope.path.empty() ? name : scope.path + '.' + name; }
  std::optional<DrawnModule> reuse(const DrawnModule& like);
  /// The name of the weight for a new layer: its own, or now and then an earlier one of the same shape.
  std::string weight_for(const std::string& path, const Shape& shape);
  DrawnModule add_module(DrawnModule module, const std::string& text, std::function<void(Model&)> make);

  std::vector<std::pair<Scope, size_t>> outer_;  ///< Each with the index of the forward that interrupted it.
  int variables_ = 0;
  int names_ = 0;
};

std::string describe(const Placement& placement);
std::string describe(const Axes& axes);

}  // namespace weft::programs
