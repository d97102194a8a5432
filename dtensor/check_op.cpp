#include "weft/dtensor/check_op.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "weft/dtensor/emit.h"
#include "weft/dtensor/ops/dimensions.h"
#include "weft/dtensor/relocate.h"
#include "weft/kernels/random.h"
#include "weft/runtime/error.h"

namespace weft {

using namespace detail;

namespace {

/// Random choices that come out the same on every rank.
class Dice {
 public:
  Dice(uint64_t seed, uint64_t stream) : seed_(seed), stream_(stream) {}

  int64_t below(int64_t limit) { return formulas::philox(seed_, stream_, rolls_++).word[0] % limit; }
  bool one_in(int64_t count) { return below(count) == 0; }
  /// Multiples of 1/64, so that short sums are exact in bf16, and clear of zero, where functions tend to have kinks.
  float value() { return static_cast<float>(8 + below(57)) / (one_in(2) ? 64.0F : -64.0F); }

 private:
  uint64_t seed_, stream_, rolls_ = 0;
};

OpInput with_values(OpInput whole, Dice& dice) {
  const bool ids = whole.dtype == DType::i32;
  check(whole.values.empty() || std::ssize(whole.values) == product(whole.shape),
        "check_op: {} values don't fill an input of shape {}.", whole.values.size(), to_string(whole.shape));
  check(!ids || whole.limit > 0, "check_op: no id is below the limit {}.", whole.limit);
  while (std::ssize(whole.values) < product(whole.shape)) {
    whole.values.push_back(ids ? static_cast<float>(dice.below(whole.limit)) : dice.value());
  }
  return whole;
}

OpInput downloaded(const DTensor& x) { return {x.shape(), x.dtype(), x.full_tensor().values()}; }

/// Every placement on every axis, with the splits of one dimension in either order.
std::vector<Layout> all_layouts(const MeshShape& mesh, const OpInput& whole) {
  std::vector<Layout> layouts{Layout::replicated(whole.shape.size())};
  for (int axis = 0; axis < std::ssize(mesh); ++axis) {
    if (mesh[axis].size == 1) continue;
    for (const Layout& layout : std::vector(layouts)) {
      if (whole.dtype != DType::i32) layouts.emplace_back(layout).partial |= axis_bit(axis);
      for (size_t dim = 0; dim < layout.dims.size(); ++dim) {
        for (int place = 0; place <= std::ssize(layout.dims[dim]); ++place) {
          std::vector<Split>& splits = layouts.emplace_back(layout).dims[dim];
          splits.insert(splits.begin() + place, Split{axis});
        }
      }
    }
  }
  return layouts;
}

/// An index into each input's layouts, for every case.
std::set<std::vector<size_t>> choose_cases(const std::vector<std::vector<Layout>>& layouts, int64_t most, Dice dice) {
  int64_t combinations = 1;
  for (const auto& choices : layouts) combinations = std::min(most, combinations * std::ssize(choices));
  std::set<std::vector<size_t>> cases;
  while (std::ssize(cases) < combinations) {
    std::vector<size_t> picks;
    picks.reserve(layouts.size());
    for (const auto& choices : layouts) picks.push_back(dice.below(std::ssize(choices)));
    cases.insert(std::move(picks));
  }
  return cases;
}

/// The row-major indices of the elements that this rank holds.
std::vector<int64_t> held_indices(const DeviceMesh& mesh, const Shape& shape, const Layout& layout) {
  std::vector<int64_t> indices{0};
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    const Range range = layout.local_range(mesh, shape, dim);
    for (const int64_t outer : std::exchange(indices, {})) {
      for (int64_t i = range.begin; i < range.end; ++i) indices.push_back(outer * shape[dim] + i);
    }
  }
  return indices;
}

/// This rank's part, made without communication. Each term of a partial sum differs from the others.
DTensor spread(const DeviceMesh& mesh, const OpInput& whole, const Layout& layout, bool strided = false) {
  int term = 0, terms = 1;
  for (int axis = 0; axis < mesh.ndim(); ++axis) {
    if (!(layout.partial & axis_bit(axis))) continue;
    term += terms * mesh.root_axis(axis).rank();
    terms *= mesh.root_axis(axis).size();
  }
  std::vector<float> values;
  for (const int64_t index : held_indices(mesh, whole.shape, layout)) {
    const auto noise = [&](int which) { return static_cast<float>((index + 3 * which) % 7 + 1) / 32; };
    float& value = values.emplace_back(term == 0 ? whole.values[index] : noise(term));
    for (int other = 1; term == 0 && other < terms; ++other) value -= noise(other);
  }
  Shape shape = layout.local_shape(mesh, whole.shape);
  Tensor local = whole.dtype == DType::i32
                     ? Tensor::from_values(mesh.device(), shape, std::vector<int32_t>(values.begin(), values.end()))
                     : Tensor::from_values(mesh.device(), shape, values, whole.dtype);
  if (strided && shape.size() > 1) {
    shape.back() += 3;
    const Tensor columns = Tensor::zeros(mesh.device(), shape, whole.dtype).columns({1, 1 + local.cols()});
    emit_copy(mesh, std::exchange(local, columns), write_to(columns));
  }
  return {local, mesh, whole.shape, layout};
}

/// Backpropagates from all the outputs at once.
void backward_from(const std::vector<DTensor>& outputs, const std::vector<DTensor>& gradients) {
  const DeviceMesh& mesh = outputs[0].mesh();
  const auto root = std::make_shared<Node>(mesh.device().recorder(), "check_op", std::vector<Edge>{});
  for (const DTensor& output : outputs) root->inputs.push_back(output.edge());
  root->outputs.emplace_back(mesh, Shape{}, DType::f32).destination({});
  root->backward = [&](Node& node) {
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (node.inputs[i]) node.inputs[i].gradient().add(gradients[i].layout(), gradients[i].to_local());
    }
  };
  run_backward(mesh.device().recorder(), {Edge{root}});
}

std::string element_text(const Shape& shape, int64_t index) {
  Shape position = strides_of(shape);
  for (size_t dim = 0; dim < shape.size(); ++dim) position[dim] = index / position[dim] % shape[dim];
  return to_string(position);
}

/// The largest finite magnitude, with a floor, since a result near zero may be the sum of terms that are not.
double scale_of(const OpInput& whole) {
  double scale = 0.1;
  for (const float value : whole.values)
    scale = std::isfinite(value) ? std::max<double>(scale, std::abs(value)) : scale;
  return scale;
}

class Checker {
 public:
  Checker(const OpFunction& function, const std::vector<OpInput>& inputs, const CheckOptions& options)
      : function_(function), options_(options) {
    check(!inputs.empty(), "check_op: it needs at least one input.");
    Dice dice(options.seed, 0);
    for (const OpInput& input : inputs) inputs_.push_back(with_values(input, dice));
    launch({{"x", 1}}, options.launch, [&](const DeviceMesh& mesh) {
      run_unsharded(mesh, dice);
      for (size_t i = 0; i < inputs_.size() && !has_bf16(); ++i) check_differences(mesh, i, dice);
    });
  }

  int64_t check_mesh(const MeshShape& shape) const {
    std::vector<std::vector<Layout>> layouts;
    layouts.reserve(inputs_.size());
    for (const OpInput& input : inputs_) layouts.push_back(all_layouts(shape, input));
    const auto cases = choose_cases(layouts, options_.most_cases, Dice(options_.seed, 1));
    launch(shape, options_.launch, [&](const DeviceMesh& mesh) {
      Dice dice(options_.seed, 2);
      for (const std::vector<size_t>& picks : cases) {
        std::vector<DTensor> inputs;
        std::string description;
        for (size_t i = 0; i < picks.size(); ++i) {
          const DTensor& x = inputs.emplace_back(vary(mesh, inputs_[i], layouts[i][picks[i]], dice));
          description += fmt::format("\n  input {}: {}{} with {}{}{}", i, name_of(x.dtype()), to_string(x.shape()),
                                     to_string(x.layout(), mesh), x.to_local().contiguous() ? "" : ", strided",
                                     x.requires_grad() ? "" : ", no gradient");
        }
        try {
          check_case(inputs, dice);
        } catch (const Error& error) {
          fail("check_op: {}\n  on rank {} of the mesh {}{}", error.what(), mesh.rank(), to_string(shape), description);
        }
      }
    });
    return std::ssize(cases);
  }

 private:
  bool has_bf16() const {
    return std::ranges::count(inputs_, DType::bf16, &OpInput::dtype) +
               std::ranges::count(outputs_, DType::bf16, &OpInput::dtype) >
           0;
  }

  static std::vector<DTensor> unsharded(const DeviceMesh& mesh, const std::vector<OpInput>& wholes, bool leaves) {
    std::vector<DTensor> tensors;
    tensors.reserve(wholes.size());
    for (const OpInput& whole : wholes) {
      const DTensor x = spread(mesh, whole, Layout::replicated(whole.shape.size()));
      tensors.push_back(x.detach(leaves && whole.dtype != DType::i32));
    }
    return tensors;
  }

  void run_unsharded(const DeviceMesh& mesh, Dice& dice) {
    const std::vector<DTensor> inputs = unsharded(mesh, inputs_, true), outputs = function_(inputs);
    check(!outputs.empty(), "check_op: the function returned no outputs.");
    for (const DTensor& output : outputs) {
      outputs_.push_back(downloaded(output));
      output_grads_.push_back(with_values({output.shape(), output.dtype()}, dice));
    }
    backward_from(outputs, unsharded(mesh, output_grads_, false));
    for (const DTensor& x : inputs) input_grads_.push_back(x.requires_grad() ? downloaded(x.grad()) : OpInput{});
  }

  /// The slope of sum(output * its gradient) along single elements of an input.
  void check_differences(const DeviceMesh& mesh, size_t input, Dice& dice) const {
    constexpr double kTolerance = 5e-3, kRounding = 3e-7;
    const std::vector<float>& grads = input_grads_[input].values;
    const int64_t size = std::ssize(grads);
    std::vector<DTensor> inputs = unsharded(mesh, inputs_, false);
    for (int64_t probe = 0; probe < std::min(size, options_.probes); ++probe) {
      const int64_t index = size <= options_.probes ? probe : dice.below(size);
      const float centre = inputs_[input].values[index], step = std::max(1.0F, std::abs(centre)) / 512;
      if (!std::isfinite(centre)) continue;
      const auto outputs_at = [&](float value) {
        OpInput moved = inputs_[input];
        moved.values[index] = value;
        inputs[input] = spread(mesh, moved, inputs[input].layout());
        return function_(inputs);
      };
      const std::vector<DTensor> above = outputs_at(centre + step), below = outputs_at(centre - step);
      double rise = 0, noise = 0;
      for (size_t output = 0; output < above.size(); ++output) {
        if (above[output].dtype() == DType::i32) continue;
        const std::vector<float> high = downloaded(above[output]).values, low = downloaded(below[output]).values;
        for (size_t i = 0; i < high.size(); ++i) {
          if (!std::isfinite(high[i])) continue;
          rise += output_grads_[output].values[i] * (double{high[i]} - low[i]);
          if (high[i] != low[i] || high.size() == 1) noise += kRounding * std::abs(high[i]);
        }
      }
      const double slope = rise / (2 * step);
      check(std::abs(slope - grads[index]) <= kTolerance * scale_of(input_grads_[input]) + noise / (2 * step),
            "check_op: unsharded, the gradient of input {} at {} is {}, but finite differences give {:.5}.", input,
            element_text(inputs_[input].shape, index), grads[index], slope);
    }
  }

  static DTensor vary(const DeviceMesh& mesh, const OpInput& whole, Layout layout, Dice& dice) {
    for (auto& splits : layout.dims) {
      for (Split& split : splits) split.grain = dice.one_in(2) ? 0 : 1 + dice.below(2);
    }
    const bool strided = dice.one_in(3), needs_grad = !dice.one_in(8) && whole.dtype != DType::i32;
    DTensor x = spread(mesh, whole, layout, strided).detach(needs_grad);
    return dice.one_in(2) ? x.mark_constant() : x;
  }

  void check_case(const std::vector<DTensor>& inputs, Dice& dice) const {
    const DeviceMesh& mesh = inputs[0].mesh();
    const int passes = dice.one_in(4) ? 2 : 1;
    for (int pass = 0; pass < passes; ++pass) {
      const std::vector<DTensor> outputs = function_(inputs);
      check(outputs.size() == outputs_.size(), "there are {} outputs, but {} unsharded.", outputs.size(),
            outputs_.size());
      std::vector<DTensor> gradients;
      for (size_t i = 0; i < outputs.size(); ++i) {
        if (pass == 0) compare("output", i, outputs[i], outputs_[i], 1);
        const std::vector<Layout> layouts = all_layouts(mesh.shape(), outputs_[i]);
        const Layout layout =
            dice.one_in(2) ? Layout{outputs[i].layout().dims} : layouts[dice.below(std::ssize(layouts))];
        gradients.push_back(spread(mesh, output_grads_[i], layout, dice.one_in(3)));
      }
      backward_from(outputs, gradients);
    }
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (!inputs[i].requires_grad()) continue;
      compare(passes == 1 ? "the gradient of input" : "the gradient, over two passes, of input", i, inputs[i].grad(),
              input_grads_[i], passes);
    }
  }

  void compare(const char* role, size_t number, const DTensor& x, const OpInput& whole, int times) const {
    check(x.shape() == whole.shape, "{} {} has shape {}, but {} unsharded.", role, number, to_string(x.shape()),
          to_string(whole.shape));
    const Layout settled{x.layout().dims};
    const std::vector<float> values = relocate(x.mesh(), Move{x.to_local(), x.shape(), x.layout(), settled}).values();
    const std::vector<int64_t> indices = held_indices(x.mesh(), x.shape(), settled);
    const double share = whole.dtype == DType::i32 ? 0 : options_.tolerance.value_or(has_bf16() ? 3e-2 : 2e-5);
    const double tolerance = share * scale_of(whole) * times;
    for (size_t i = 0; i < values.size(); ++i) {
      const float value = values[i], wanted = whole.values[indices[i]] * static_cast<float>(times);
      if (value == wanted || std::abs(value - wanted) <= tolerance || (std::isnan(value) && std::isnan(wanted)))
        continue;
      fail("{} {} ({}) is {} at {}, but {} unsharded,", role, number, to_string(x.layout(), x.mesh()), value,
           element_text(x.shape(), indices[i]), wanted);
    }
  }

  const OpFunction& function_;
  const CheckOptions& options_;
  std::vector<OpInput> inputs_, outputs_, output_grads_, input_grads_;
};

}  // namespace

int64_t check_op(const OpFunction& function, const std::vector<OpInput>& inputs, const CheckOptions& options) {
  const Checker checker(function, inputs, options);
  int64_t cases = 0;
  for (const MeshShape& shape : options.meshes) cases += checker.check_mesh(shape);
  return cases;
}

int64_t check_op(const std::function<DTensor(const std::vector<DTensor>&)>& function,
                 const std::vector<OpInput>& inputs, const CheckOptions& options) {
  return check_op([&](const std::vector<DTensor>& x) { return std::vector{function(x)}; }, inputs, options);
}

}  // namespace weft
