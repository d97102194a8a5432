#pragma once

#include <functional>
#include <string>
#include <vector>

#include "weft/dtensor/emit.h"
#include "weft/dtensor/signature.h"

namespace weft {

class Parameter;

/// What an op's backward function works with. Its tensors are local and laid out as in the forward pass.
class OpBackward {
 public:
  OpBackward(const DeviceMesh& mesh, const Sharding& sharding, detail::Node& node)
      : mesh_(mesh), sharding_(sharding), node_(node), taken_(node.outputs.size()) {}

  const DeviceMesh& mesh() const { return mesh_; }

  /// Whether anything has given an output a gradient.
  bool has_grad(size_t output) const { return taken_[output] || !node_.outputs[output].empty(); }
  /// The gradient of an output: zeros if nothing used it. It must not be written to.
  const Tensor& grad(size_t output = 0);

  bool needs(size_t input) const { return static_cast<bool>(node_.inputs[input]); }
  /// Where an input's gradient goes: a write or an accumulation, in f32 for a parameter. Absent if none is needed.
  Operand into(size_t input);
  /// The same for a kernel that can only write, in `dtype`, and can't leave an output out. Follow it with `pass`.
  Tensor scratch(size_t input, DType dtype);
  /// Makes `local` an input's gradient, without a copy.
  void pass(size_t input, const Tensor& local);
  /// Where to add to an output's gradient before `grad` takes it, if the op made another output from that one.
  Operand into_output(size_t output);
  /// Takes an input's gradient as a matrix product, if the op that made the input offers to. Otherwise it is null.
  detail::Gradient::ProductSink product_sink(size_t input) const;

 private:
  const DeviceMesh& mesh_;
  const Sharding& sharding_;
  detail::Node& node_;
  std::vector<Tensor> taken_;
  std::vector<bool> delivered_ = std::vector<bool>(node_.inputs.size());
};

/// One call of an op, built in or a user's own. It brings the inputs to the layouts that the signature asks for, so
/// the op itself only emits local work:
///
///     OpCall op("square", {"... -> ..."}, {x});
///     const Tensor in = op.input(0);
///     emit_map(op.mesh(), "square", formulas::Multiply{}, {in, in, write_to(op.output(0))});
///     return op.finish([in](OpBackward& back) { ... })[0];
class OpCall {
 public:
  OpCall(const std::string& name, const Signature& signature, const std::vector<DTensor>& inputs)
      : OpCall(name, propagate(name, signature, inputs), inputs) {}
  OpCall(std::string name, Sharding sharding, const std::vector<DTensor>& inputs);

  const std::string& name() const { return name_; }
  const DeviceMesh& mesh() const { return mesh_; }
  const Sharding& sharding() const { return sharding_; }

  /// The inputs, in the layouts that the op needs.
  const std::vector<DTensor>& inputs() const { return inputs_; }
  /// This rank's part of an input; null if the input is. It may be a view of columns.
  Tensor input(size_t index) const { return inputs_[index] ? inputs_[index].to_local() : Tensor{}; }
  /// Which indices of an input's dimension that part has.
  Range input_range(size_t index, size_t dim) const { return inputs_[index].local_range(dim); }
  /// Throws unless the inputs at `indices` that are present have one floating-point type, and returns it.
  DType common_type(std::initializer_list<size_t> indices) const;

  /// Notes a number that the result depends on, such as a scale or a sequence length. A pipeline looks for those that
  /// change with the size of the batch before it cuts the batch unasked.
  void note_constant(double value) { constants_.push_back(value); }
  const std::vector<double>& constants() const { return constants_; }

  Shape output_shape(size_t index) const;
  /// Allocates this rank's part of an output, by default of the first input's type.
  Tensor output(size_t index, std::optional<DType> dtype = {});
  /// Uses `local` as an output. `hint` may offer memory for its gradient.
  void set_output(size_t index, Tensor local, detail::Gradient::DestinationHint hint = {});
  const std::vector<Tensor>& outputs() const { return outputs_; }

  /// Returns the outputs. `backward` keeps what it captures, which should be local tensors, until it has run.
  std::vector<DTensor> finish(std::function<void(OpBackward&)> backward = {});

 private:
  std::string name_;
  Sharding sharding_;
  DeviceMesh mesh_;
  std::vector<DTensor> inputs_;
  std::vector<Tensor> moved_;  ///< The inputs that were redistributed into new memory.
  std::vector<Tensor> outputs_;
  std::vector<double> constants_;
  std::vector<detail::Gradient::DestinationHint> hints_;
};

namespace detail {

/// For an op's errors: `[2, 5]`, or `[2, 5] ("head.weight")` if the tensor has a name.
std::string describe_shape(const DTensor& tensor);

/// Sees every op of a rank, for plans and checks. See Recorder::set_op_observer.
class OpObserver {
 public:
  virtual ~OpObserver() = default;

  /// Called as `op` finishes. `inputs` are where their gradients will go; it may put nodes of its own in the way.
  virtual void observe(const OpCall& /*op*/, std::vector<Edge>& /*inputs*/) {}
  /// Called after that, with what the op returns.
  virtual void observe_results(const OpCall& /*op*/, const std::vector<DTensor>& /*results*/) {}
  /// Called for the result of `scalar`, and for the stand-in of a parameter's value.
  virtual void observe_scalar(const DTensor& /*tensor*/, float /*value*/) {}
  virtual void observe_parameter(const Parameter& /*parameter*/, const DTensor& /*value*/) {}
  /// Called by `dropout`, also where it is off.
  virtual void observe_dropout(const DTensor& /*input*/, float /*probability*/) {}
  /// Called where attention deals out the columns of its queries by `splits`, which no operand's layout shows. Each
  /// `group` of columns reads one KV head.
  virtual void observe_heads(int64_t /*columns*/, const std::vector<Split>& /*splits*/, int64_t /*group*/) {}
  /// Whether it reads every op's outputs, so that no op may be folded into another.
  virtual bool reads_outputs() const { return false; }
};

}  // namespace detail

}  // namespace weft
