#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "weft/dtensor/layout.h"
#include "weft/runtime/recorder.h"

namespace weft::detail {

/// A range of a tensor's first dimension, or by default all of the tensor.
using Rows = std::optional<Range>;
inline Tensor rows_of(const Tensor& tensor, Rows rows) { return tensor && rows ? tensor.slice(*rows) : tensor; }

/// The gradient of one value, as its consumers add to it. Each adds in the layout that suits it, so the gradient is
/// a sum of terms; those of one layout are added up before anything is communicated.
class Gradient {
 public:
  struct Term {
    Layout layout;
    Tensor local;
    bool borrowed = false;  ///< Another gradient may hold it too.
  };
  /// Offers memory for the first term, so that a kernel writes it where it is needed next. May return nothing.
  using DestinationHint = std::function<Operand(const Layout&)>;
  /// Takes some rows of a term that is the matrix product `left` times `right`. `left` holds only those rows.
  using ProductSink = std::function<void(const Tensor& left, const Tensor& right, Rows rows)>;
  /// Lets the op that made a value run its own backward pass as the epilogue of the GEMM that makes the value's
  /// gradient. Given the term's layout, it returns a sink, or nothing if it can't. A term that goes there is not kept.
  using EpilogueOffer = std::function<ProductSink(const Layout&)>;

  Gradient(DeviceMesh mesh, Shape shape, DType dtype, DestinationHint hint = {})
      : mesh_(std::move(mesh)), shape_(std::move(shape)), dtype_(dtype), hint_(std::move(hint)) {}

  DType dtype() const { return dtype_; }
  bool empty() const { return terms_.empty(); }

  /// Where a kernel is to write or accumulate a term. Without `may_accumulate`, it is always a write.
  Operand destination(const Layout& layout, bool may_accumulate = true);
  /// Adds a term that exists already, without copying it.
  void add(const Layout& layout, const Tensor& local);

  void offer_epilogue(EpilogueOffer offer) { epilogue_ = std::move(offer); }
  ProductSink product_sink(const Layout& layout) const { return epilogue_ ? epilogue_(layout) : nullptr; }

  /// Removes the terms and returns them, one for each layout.
  std::vector<Term> take_terms();
  /// Removes the terms and returns their sum in `layout`, or zeros.
  Tensor take(const Layout& layout);

 private:
  DeviceMesh mesh_;
  Shape shape_;
  DType dtype_;
  DestinationHint hint_;
  EpilogueOffer epilogue_;
  std::vector<Term> terms_;
};

struct Node;

/// One output of a node. Null for a value that needs no gradient.
struct Edge {
  std::shared_ptr<Node> node;
  size_t output = 0;

  explicit operator bool() const { return node != nullptr; }
  Gradient& gradient() const;
  bool operator==(const Edge&) const = default;
};

/// An entry of the tape. Nodes run in the reverse of the order they were made in, which all ranks share.
struct Node {
  Node(Recorder& recorder, std::string name, std::vector<Edge> inputs);
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  ~Node();

  std::string name;
  uint64_t serial;
  Context context;
  std::vector<Edge> inputs;
  std::vector<Gradient> outputs;
  /// Takes the outputs' gradients and adds to the inputs'. Unset for a leaf, which keeps what it is given.
  std::function<void(Node&)> backward;
  /// A node with inputs runs once and then lets go of what it saved. One with none serves any number of passes.
  bool spent = false;
};

inline Gradient& Edge::gradient() const { return node->outputs[output]; }

/// Runs the tape behind `roots`, whose gradients have been seeded.
void run_backward(Recorder& recorder, const std::vector<Edge>& roots);

}  // namespace weft::detail
