#include "weft/nn/balance.h"

#include "weft/dtensor/op.h"
#include "weft/dtensor/ops.h"
#include "weft/runtime/error.h"

namespace weft {

using namespace detail;

namespace {

/// Adds up [batch, seq, n] values over each document. The result broadcasts against the values.
class DocumentSums {
 public:
  explicit DocumentSums(const DTensor& positions) {
    if (!positions) return;
    const Shape& shape = positions.shape();
    // A document may have begun before its row did.
    starts_ = reshape(maximum(arange(positions.mesh(), shape[1]) - positions, 0), {shape[0], shape[1], 1});
  }

  DTensor operator()(const DTensor& values) const {
    if (!starts_) return sum(values, {1}, /*keep_dims=*/true);
    const DTensor starts = broadcast_to(starts_, values.shape());
    return gather(scatter_add(full_like(values, 0), 1, starts, values), 1, starts);
  }

 private:
  DTensor starts_;
};

}  // namespace

Balance measure_balance(const DTensor& probabilities, const DTensor& choices, const TokenRows& rows) {
  const DTensor &targets = rows.targets, &positions = rows.positions;
  check(targets && targets.ndim() == 2 && probabilities.ndim() == 2 &&
            product(targets.shape()) == probabilities.shape()[0],
        "the experts' balancing loss needs targets of shape [batch, seq] with one for each of {} tokens, but has {}.",
        probabilities.shape().at(0), targets ? describe_shape(targets) : "none");
  check(!positions || positions.shape() == targets.shape(),
        "the experts' balancing loss needs positions of the targets' shape, {}, but has {}.",
        to_string(targets.shape()), positions ? describe_shape(positions) : "none");
  check(
      choices && choices.dtype() == DType::i32 && choices.ndim() == 2 && choices.shape()[0] == probabilities.shape()[0],
      "the experts' balancing loss needs i32 choices with a row for each of {} tokens, but has {}.",
      probabilities.shape()[0],
      choices ? fmt::format("{} {}", name_of(choices.dtype()), describe_shape(choices)) : "none");
  const int64_t batch = targets.shape()[0], seq = targets.shape()[1], experts = probabilities.shape()[1];

  // The choices are few, so each rank counts those of its whole rows, also where it holds only a part of their tokens.
  const DTensor by_row =
      reshape(choices.redistribute(reshape(targets, {batch * seq, 1}).layout()), {batch, seq, choices.shape()[1]});
  const DTensor counted = reshape(cast(targets >= 0, DType::f32), {batch, seq, 1});
  const DTensor none = broadcast_to(full_like(counted, 0), {batch, seq, experts});
  const DTensor chosen = scatter_add(none, 2, maximum(by_row, 0), cast(by_row >= 0, DType::f32));

  const DocumentSums per_document(positions);
  const DTensor length = per_document(full_like(counted, 1)), weight = per_document(counted);
  const DTensor slopes = per_document(chosen) * (weight * experts / (length * length));
  const DTensor loss =
      sum(cast(probabilities, DType::f32) * reshape(broadcast_to(slopes, none.shape()), probabilities.shape()));

  const DTensor load = sum(chosen * (weight > 0), {1});
  return {.loss = {loss, sum(counted)},
          .imbalance = {sum(max(load, 1).values * experts), sum(load)},
          .is_padding = reshape(broadcast_to(weight == 0, counted.shape()), {batch * seq, 1})};
}

}  // namespace weft
