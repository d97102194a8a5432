#include "weft/dtensor/signature.h"

#include <algorithm>
#include <cctype>

#include "weft/dtensor/route.h"
#include "weft/runtime/error.h"

namespace weft {

using namespace detail;

namespace {

constexpr char kNoFactor = '_';
constexpr char kLeading = '.';

/// A letter, or -1 - k for leading dimension k.
using Factor = int;

/// "... i, o i" as {".i", "oi"}.
std::vector<std::string> parse_operands(std::string_view text) {
  std::vector<std::string> operands(1);
  for (const char c : text) {
    if (c == ',') {
      operands.emplace_back();
    } else if (c != ' ' && (c != kLeading || !operands.back().ends_with(kLeading))) {
      operands.back() += c;
    }
  }
  return operands;
}

bool contains(const std::vector<size_t>& indices, size_t index) { return std::ranges::count(indices, index) > 0; }

class Propagation {
 public:
  Propagation(std::string_view op, const Signature& signature, std::span<const DTensor> inputs)
      : op_(op), signature_(signature), inputs_(inputs) {
    const size_t arrow = signature.factors.find("->");
    require(arrow != std::string::npos, "it has no \"->\"");
    const auto input_letters = parse_operands(std::string_view(signature.factors).substr(0, arrow));
    require(input_letters.size() == inputs.size(), "it has another number of inputs");
    for (size_t i = 0; i < inputs.size(); ++i) {
      check(inputs[i] || contains(signature.optional, i), "{}: input {} is a null DTensor.", op, i);
      bind_input(input_letters[i], inputs[i]);
    }
    for (const auto& letters : parse_operands(std::string_view(signature.factors).substr(arrow + 2))) {
      output_factors_.push_back(expand(letters));
    }

    for (const size_t weight : signature.weights) choose_from(weight);
    for (size_t i = 0; i < inputs.size(); ++i) choose_from(i);
    if (signature.linear) {
      stays_partial_ = ~chosen_;
      for (const DTensor& input : inputs) stays_partial_ &= input ? input.layout().partial : ~AxisSet{0};
    }
  }

  Sharding result() const {
    Sharding sharding{.linear = signature_.linear};
    for (size_t i = 0; i < output_factors_.size(); ++i) {
      const Shape shape = output_shape(i);
      const Layout split = layout_for(output_factors_[i], shape);
      sharding.outputs.push_back({shape,
                                  {split.dims, (chosen_ & ~split.sharded()) | stays_partial_},
                                  split,
                                  describe(output_factors_[i], shape)});
    }
    for (size_t i = 0; i < inputs_.size(); ++i) {
      Sharding::Port& port = sharding.inputs.emplace_back();
      if (!inputs_[i]) continue;
      // An input whose own grains cut it at the same places stays as it is.
      const Layout own{inputs_[i].layout().dims}, wanted = layout_for(input_factors_[i], inputs_[i].shape());
      const Layout& split = route(inputs_[i].mesh().shape(), inputs_[i].shape(), own, wanted).empty() ? own : wanted;
      const AxisSet partial = contains(signature_.addends, i) ? sharding.outputs[0].layout.partial : stays_partial_;
      port = {inputs_[i].shape(),
              {split.dims, partial},
              {split.dims, chosen_ & ~split.sharded() & ~partial},
              describe(input_factors_[i], inputs_[i].shape())};
    }
    return sharding;
  }

 private:
  void require(bool condition, std::string_view problem) const {
    if (condition) return;
    std::string shapes;
    for (const DTensor& input : inputs_) {
      if (input) shapes += (shapes.empty() ? "" : ", ") + to_string(input.shape());
    }
    fail("{}: inputs of shapes {} don't fit \"{}\": {}.", op_, shapes, signature_.factors, problem);
  }

  std::vector<Factor> expand(const std::string& letters) const {
    std::vector<Factor> factors;
    for (const char letter : letters) {
      require(letter == kLeading || letter == kNoFactor || std::isalpha(static_cast<unsigned char>(letter)),
              "factors are letters");
      if (letter != kLeading) factors.push_back(letter);
      for (int k = 0; letter == kLeading && k < leading_.value_or(0); ++k) factors.push_back(-1 - k);
    }
    return factors;
  }

  /// The number of blocks in a factor, or 0 if it may be cut anywhere.
  int64_t blocks(Factor factor) const {
    const auto entry = factor > 0 ? signature_.blocks.find(static_cast<char>(factor)) : signature_.blocks.end();
    return entry == signature_.blocks.end() ? 0 : entry->second;
  }

  bool may_split(Factor factor) const {
    return factor != kNoFactor && (factor < 0 || signature_.whole.find(static_cast<char>(factor)) == std::string::npos);
  }

  std::vector<Sharding::Factor> describe(const std::vector<Factor>& factors, const Shape& shape) const {
    std::vector<Sharding::Factor> described(factors.size());
    for (size_t dim = 0; dim < factors.size(); ++dim) {
      const Factor factor = factors[dim];
      described[dim] = {factor, !may_split(factor) ? 1 : blocks(factor) > 0 ? blocks(factor) : shape[dim]};
    }
    return described;
  }

  std::string first_dimension_with(Factor factor) const {
    for (size_t i = 0;; ++i) {
      const auto found = std::ranges::find(input_factors_[i], factor);
      if (!inputs_[i] || found == input_factors_[i].end()) continue;
      return fmt::format("dimension {} of {}", found - input_factors_[i].begin(), describe_input(i, inputs_[i]));
    }
  }

  void bind_input(const std::string& letters, const DTensor& input) {
    if (input && !leading_ && letters.starts_with(kLeading))
      leading_ = std::ssize(input.shape()) + 1 - std::ssize(letters);
    const auto& factors = input_factors_.emplace_back(expand(letters));
    if (!input) return;
    const size_t index = input_factors_.size() - 1;
    if (factors.size() != input.ndim()) {
      require(false,
              fmt::format("{} has {} dimensions, not {}", describe_input(index, input), input.ndim(), factors.size()));
    }
    for (size_t dim = 0; dim < factors.size(); ++dim) {
      if (factors[dim] == kNoFactor) continue;
      const int64_t extent = input.shape()[dim], count = blocks(factors[dim]);
      const int64_t first = extents_.emplace(factors[dim], extent).first->second;
      if (count > 0 ? extent % count == 0 : extent == first) continue;
      const std::string own = fmt::format("dimension {} of {} is {}", dim, describe_input(index, input), extent);
      require(false, count > 0 ? fmt::format("{}, which is not a multiple of {}", own, count)
                               : fmt::format("{}, but {} is {}", own, first_dimension_with(factors[dim]), first));
    }
  }

  void choose_from(size_t index) {
    if (!inputs_[index]) return;
    for (size_t dim = 0; dim < inputs_[index].ndim(); ++dim) {
      const Factor factor = input_factors_[index][dim];
      if (!may_split(factor)) continue;
      for (const Split& split : inputs_[index].layout().dims[dim]) {
        if (!(chosen_ & axis_bit(split.axis))) splits_[factor].push_back(split);
        chosen_ |= axis_bit(split.axis);
      }
    }
  }

  Shape output_shape(size_t index) const {
    if (index < signature_.output_shapes.size()) {
      require(signature_.output_shapes[index].size() == output_factors_[index].size(),
              "an output shape doesn't either");
      return signature_.output_shapes[index];
    }
    Shape shape;
    for (const Factor factor : output_factors_[index]) {
      require(factor == kNoFactor || extents_.contains(factor), "an output has a factor that no input has");
      shape.push_back(factor == kNoFactor ? 1 : extents_.at(factor));
    }
    return shape;
  }

  Layout layout_for(const std::vector<Factor>& factors, const Shape& shape) const {
    Layout layout = Layout::replicated(shape.size());
    for (size_t dim = 0; dim < shape.size(); ++dim) {
      const auto splits = splits_.find(factors[dim]);
      if (splits == splits_.end()) continue;
      require(std::ranges::count(factors, factors[dim]) == 1, "a factor that one tensor has twice must be whole");
      layout.dims[dim] = splits->second;
      if (const int64_t count = blocks(factors[dim])) {
        for (Split& split : layout.dims[dim]) split.grain = shape[dim] / count;
      }
    }
    return layout;
  }

  std::string_view op_;
  const Signature& signature_;
  std::span<const DTensor> inputs_;
  std::optional<int64_t> leading_;  ///< How many dimensions "..." stands for.
  std::vector<std::vector<Factor>> input_factors_, output_factors_;
  std::map<Factor, int64_t> extents_;
  std::map<Factor, std::vector<Split>> splits_;
  AxisSet chosen_ = 0;
  AxisSet stays_partial_ = 0;
};

}  // namespace

Sharding propagate(std::string_view op, const Signature& signature, std::span<const DTensor> inputs) {
  return Propagation(op, signature, inputs).result();
}

}  // namespace weft
