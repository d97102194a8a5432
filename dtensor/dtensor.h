#pragma once

#include <iosfwd>
#include <memory>
#include <optional>
#include <vector>

#include "weft/dtensor/autograd.h"
#include "weft/dtensor/layout.h"

namespace weft {

/// A tensor spread over a mesh: a cheap handle to this rank's part, with the global shape and the layout.
/// Whatever may communicate (ops, `redistribute`, `full_tensor`, `item`, `grad`, `backward`) is called by every rank.
class DTensor {
 public:
  DTensor() = default;
  DTensor(Tensor local, const DeviceMesh& mesh, Shape shape, Layout layout, detail::Edge edge = {});

  /// Makes each rank's `local` its part, without a copy. Axes outside `mesh` are taken to be replicated.
  /// If the global shape isn't given, the ranks add up their extents, which they can't do inside a recording.
  static DTensor from_local(const Tensor& local, const DeviceMesh& mesh, const std::vector<Placement>& placements,
                            const std::optional<Shape>& shape = {});

  explicit operator bool() const { return state_ != nullptr; }
  /// The whole mesh, whichever slice of it placed the tensor.
  const DeviceMesh& mesh() const;
  const Shape& shape() const;
  size_t ndim() const { return shape().size(); }
  DType dtype() const;
  const Layout& layout() const;
  /// On an axis of one rank, always Replicate.
  Placement placement(std::string_view axis) const;
  /// The indices of dimension `dim` that this rank holds.
  Range local_range(size_t dim) const { return layout().local_range(mesh(), shape(), dim); }

  const Tensor& to_local() const;
  /// The whole tensor, on every rank.
  Tensor full_tensor() const;
  /// The value of a tensor of one element.
  float item() const;

  /// The same values with new placements on the axes of `mesh`; other axes stay as they are. Differentiable.
  DTensor redistribute(const DeviceMesh& mesh, const std::vector<Placement>& placements,
                       std::source_location source = std::source_location::current()) const;
  DTensor redistribute(const Layout& target) const;
  /// For an op's input. Within a forward pass, asking again returns the same tensor, so that several consumers share
  /// one collective each way. A gathered result is evicted a few ops later, and gathered again if backward reads it.
  DTensor redistribute_shared(const Layout& target) const;
  /// The same for a caller that does the all-gather itself: it must fill the result, for which nothing is emitted.
  /// Returns null if the gathered tensor is at hand already.
  DTensor reserve_gather(const Layout& target) const;

  bool requires_grad() const;
  /// The same memory, cut off from the tape; with `requires_grad`, as a leaf that collects its gradient.
  DTensor detach(bool requires_grad = false) const;
  /// What a leaf has collected, in its own layout with Partial as Replicate.
  DTensor grad() const;
  /// Backpropagates `gradient`, which for a tensor of one element defaults to 1.
  void backward(const DTensor& gradient = {}) const;

  /// What errors call it. Parameters and the tensors of a Trainer's batch have names; for others it is empty.
  const std::string& name() const;
  DTensor& set_name(std::string name);

  const detail::Edge& edge() const;
  /// A separate handle to the same memory and the same place on the tape.
  DTensor alias() const;
  /// Goes up with each tensor that this rank makes.
  uint64_t serial() const;
  /// Gives all copies of this handle other memory and another place on the tape, and returns those that it had. A
  /// pipeline does this, so that the model's own variables stand for what a later stage has received.
  std::pair<Tensor, detail::Edge> rebind(std::pair<Tensor, detail::Edge> contents) const;
  /// Marks the result of an op, which nothing will overwrite.
  DTensor& mark_constant();
  /// The same for handles to the same values on this rank, whatever their layouts.
  uint64_t value_id() const;
  /// A count is handed out as a float, so that any op takes it. This is the i32 that it was rounded from, or null.
  const DTensor& exact_count() const;
  DTensor& set_exact_count(DTensor exact);

 private:
  struct State;
  const State& state() const;
  /// The same, after telling the UseObserver.
  const State& used() const;
  DTensor find_shared(const Layout& target) const;
  DTensor share(const Layout& target, bool filled_by_caller) const;

  std::shared_ptr<State> state_;
};

/// A tensor at which a backward pass starts, and its gradient, which for one element defaults to 1.
struct BackwardRoot {
  DTensor value;
  DTensor gradient = {};
};

/// One backward pass from several tensors, which may share parts of their tapes.
void backward(const std::vector<BackwardRoot>& roots);

namespace detail {

/// See Recorder::set_use_observer.
class UseObserver {
 public:
  virtual ~UseObserver() = default;
  virtual void observe_use(const DTensor& tensor) = 0;
};

/// `input 1`, or `input 1 ("head.weight")` if it has a name.
std::string describe_input(size_t index, const DTensor& input);

}  // namespace detail

/// Spreads a tensor that the first rank of `mesh` holds; the others pass one of the same shape and type.
DTensor distribute_tensor(const Tensor& whole, const DeviceMesh& mesh, const std::vector<Placement>& placements);

/// "f32[8, 4] with Shard(0) on dp; this rank holds [0:4, 0:4]". Doesn't communicate.
std::string to_string(const DTensor& tensor);
std::ostream& operator<<(std::ostream& out, const DTensor& tensor);

/// A table of the blocks of a tensor of one or two dimensions, and the ranks that hold each.
std::string draw_sharding(const DTensor& tensor);

}  // namespace weft
