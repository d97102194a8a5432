#pragma once

#include <unordered_map>
#include <unordered_set>

#include "weft/dtensor/backward_pass.h"
#include "weft/nn/parameter_state.h"
#include "weft/rpc/autograd.h"

// A tensor that needs a gradient travels with a reference to its place on the sender's tape. On the receiver's tape it
// is a node that holds this reference, and whose backward pass is a call to the sender. So a remote tape lives exactly
// as long as a local one would.
//
// A backward pass has two phases. It first follows the tapes from its roots, to tell each worker which of the tensors
// that it has sent will get a gradient; the others went unused. Each worker then runs its tape from the newest node to
// the oldest, as ever, but stops at each of those tensors until its gradient has come. No worker can wait for another
// in a circle, since a tensor is always sent before it is used.

namespace weft::rpc::detail {

/// A tensor's place on the tape of the worker that sent it.
struct SentTensor {
  weft::detail::Edge edge;
  Shape shape;
  uint64_t serial = 0;  ///< Taken when it was sent, from the same count as the nodes'.
};

/// Null if the tensor needs no gradient.
RRef<SentTensor> remember_sent(Worker& worker, const DTensor& tensor);
DTensor attach_received(Worker& worker, const Tensor& local, RRef<SentTensor> source);

/// One use of a remote module's parameter, with the given values. Its gradient goes to the pass that reaches it.
DTensor attach_parameter(const std::shared_ptr<weft::detail::ParameterState>& parameter, const Tensor& values);

/// One worker's part in a backward pass.
class Pass : public std::enable_shared_from_this<Pass> {
 public:
  Pass(Worker& worker, uint64_t id);
  ~Pass();

  /// The first phase. Returns `found`, along with the parts that it has started on other workers.
  Future<Gradients> explore(std::vector<weft::detail::Edge> edges, Gradients found);
  void expect(const SentTensor& sent);

  /// The second phase: runs the tape as far as it can. The result is done once the other workers have done the same
  /// with the gradients that this gave them.
  Future<void> advance();
  void add_root(const weft::detail::Edge& edge) { tape_.add(edge); }
  /// `gradient` is null if the receiver's ops made none.
  void deliver(const SentTensor& sent, const Tensor& gradient);

  /// Adds the other's gradients of parameters to its own.
  void add(const Pass& other);
  /// Null if the parameter has no gradient in this pass.
  Tensor gradient_of(const Parameter& parameter) const;

 private:
  struct Expected {
    weft::detail::Edge edge;
    std::optional<Tensor> gradient;
  };
  struct Collected {
    std::shared_ptr<weft::detail::ParameterState> parameter;  ///< Held so that no other can take its address.
    Tensor gradient;
  };

  void collect(const std::shared_ptr<weft::detail::ParameterState>& parameter, const Tensor& gradient);

  std::weak_ptr<Agent> agent_;
  DeviceMesh mesh_;
  uint64_t id_;
  weft::detail::BackwardPass tape_;
  std::unordered_set<uint64_t> explored_;                  ///< The nodes' serial numbers.
  std::map<uint64_t, Expected, std::greater<>> expected_;  ///< By SentTensor::serial.
  std::unordered_map<const weft::detail::ParameterState*, Collected> collected_;
};

RRef<Pass> start_pass(Worker& worker, uint64_t id);
/// Has the owner of two finished parts make a third, with the sum of their gradients.
RRef<Pass> add_passes(const RRef<Pass>& first, const RRef<Pass>& second);

/// The functions that the two phases and `add_passes` call.
std::vector<AnyFunction> backward_functions();

}  // namespace weft::rpc::detail
