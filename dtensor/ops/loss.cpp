#include "weft/dtensor/ops/loss.h"

#include <algorithm>

#include "weft/dtensor/op.h"
#include "weft/dtensor/ops/elementwise.h"
#include "weft/dtensor/ops/reduce.h"
#include "weft/dtensor/ops/reshape.h"
#include "weft/dtensor/relocate.h"
#include "weft/runtime/error.h"
#include "weft/runtime/rematerializer.h"

namespace weft {

using namespace detail;

namespace {

/// Enough rows that reading the weight and accumulating its gradient hide behind a chunk's GEMMs.
int64_t chunk_rows(const Device& device) { return device.kind() == DeviceKind::cuda ? 4096 : 512; }

/// Keeps the program short enough to record, so that a batch far too large gets its report of memory.
constexpr int64_t kMostChunks = 1024;

/// This rank's part of a cross entropy: some of the rows, and some of the vocabulary.
struct LossShard {
  /// `classes` is the input and the dimension that run over the vocabulary.
  LossShard(OpCall& op, size_t targets_input, std::pair<size_t, size_t> classes)
      : mesh(op.mesh()),
        targets(contiguous(mesh, op.input(targets_input)).reshape({op.input(targets_input).size(), 1})),
        total(op.output(0, DType::f32)),
        shard{op.input_range(classes.first, classes.second).begin,
              op.sharding().inputs[classes.first].shape[classes.second]},
        vocabulary_splits(op.sharding().inputs[classes.first].layout.dims[classes.second]) {}

  Tensor new_losses() const { return Tensor::empty(mesh.device(), targets.shape(), DType::f32); }

  /// Of every vocabulary shard, for the logits of `rows`. There are none if this rank has the whole vocabulary, since
  /// the loss's kernel then finds them in the same pass.
  Tensor gather_statistics(const Tensor& logits, Range rows) const {
    if (vocabulary_splits.empty()) return {};
    const Tensor local = Tensor::empty(mesh.device(), {logits.rows(), 3}, DType::f32);
    emit_kernel(mesh, "logit_statistics", &Kernels::logit_statistics,
                {.logits = logits, .targets = targets.slice(rows), .statistics = write_to(local)}, shard);
    Move move{local, local.shape(), Layout::replicated(2), Layout::replicated(2)};
    for (const Split& split : vocabulary_splits) {
      move.from.dims[0].push_back({split.axis});
      move.shape[0] *= mesh.shape()[split.axis].size;
    }
    return relocate(mesh, move);
  }

  void emit_rows(const Tensor& logits, Range rows, const Tensor& statistics, const Tensor& losses,
                 const Tensor& grad_total = {}, const Tensor& grad_logits = {}) const {
    emit_kernel(mesh, "cross_entropy", &Kernels::cross_entropy,
                {.logits = logits,
                 .targets = targets.slice(rows),
                 .statistics = statistics,
                 .grad_loss = grad_total,
                 .losses = write_to(losses.slice(rows)),
                 .grad_logits = write_to(grad_logits)},
                shard);
  }

  void emit_total(const Tensor& losses) const {
    // Every vocabulary shard has the whole loss, but the result is partial over them, so only the first may count it.
    const Tensor sum = Tensor::empty(mesh.device(), {}, DType::f32);
    emit_sum(mesh, losses, write_to(sum));
    const bool counts = is_first_on(mesh, Layout{{vocabulary_splits}}.sharded());
    emit_map(mesh, "keep_on_first", formulas::KeepIf{counts}, {sum, write_to(total)});
  }

  DeviceMesh mesh;
  Tensor targets;
  Tensor total;  ///< The result.
  VocabularyShard shard;
  std::vector<Split> vocabulary_splits;
};

/// This rank's part of a head and its loss.
struct ChunkedHead {
  LossShard loss;
  Tensor x, weight;

  /// Emits the loss and, given the gradient of the total, the gradients of x and the weight along with it.
  void emit(const Tensor& grad_total = {}, const Operand& grad_x = {}, Operand grad_weight = {}) const {
    const DeviceMesh& mesh = loss.mesh;
    const Tensor losses = loss.new_losses();
    const auto chunks =
        static_cast<int>(std::clamp<int64_t>(ceil_div(x.rows(), chunk_rows(mesh.device())), 1, kMostChunks));
    for (int chunk = 0; chunk < chunks; ++chunk, grad_weight.access = Access::accumulate) {
      const Range rows = Split{}.piece({0, x.rows()}, chunk, chunks);
      const Tensor logits = Tensor::empty(mesh.device(), {rows.size(), weight.rows()}, x.dtype());
      emit_gemm(mesh, "head", x.slice(rows), weight, {}, write_to(logits), {.transpose_b = true});
      loss.emit_rows(logits, rows, loss.gather_statistics(logits, rows), losses, grad_total,
                     grad_total ? logits : Tensor{});
      if (grad_x.tensor) {
        emit_gemm(mesh, "head.grad_input", logits, weight, {}, {grad_x.tensor.slice(rows), grad_x.access}, {});
      }
      emit_gemm(mesh, "head.grad_weight", logits, x.slice(rows), {}, grad_weight, {.transpose_a = true});
    }
    loss.emit_total(losses);
  }
};

/// x as a matrix with a row for each target.
DTensor rows_for(std::string_view op, const DTensor& x, const DTensor& targets) {
  check(targets.dtype() == DType::i32, "{}: targets must be i32, not {}.", op, name_of(targets.dtype()));
  const int64_t rows = product(targets.shape());
  check(x.ndim() > 0 && product(std::span(x.shape()).first(x.ndim() - 1)) == rows,
        "{}: {} doesn't have one row for each of the targets {}.", op, to_string(x.shape()),
        to_string(targets.shape()));
  return reshape(x, {rows, x.shape().back()});
}

DTensor count_targets(const DTensor& targets) {
  check(product(targets.shape()) <= INT32_MAX, "a loss takes at most {} targets, not {}.", INT32_MAX,
        product(targets.shape()));
  OpCall op("count_targets", {"... -> "}, {targets});
  emit_kernel(op.mesh(), "count", &Kernels::count, {.in = op.input(0), .out = write_to(op.output(0, DType::i32))},
              {.non_negative = true});
  const DTensor exact = op.finish()[0];
  return cast(exact, DType::f32).set_exact_count(exact);
}

}  // namespace

Loss linear_cross_entropy(const DTensor& x, const DTensor& weight, const DTensor& targets) {
  OpCall op("linear_cross_entropy", {.factors = "t d, v d, t -> ", .whole = "d", .weights = {1}},
            {rows_for("linear_cross_entropy", x, targets), weight, flatten(targets)});
  op.common_type({0, 1});
  const ChunkedHead head{LossShard(op, 2, {1, 0}), op.input(0), op.input(1)};
  // The backward pass makes the logits again, and gets the loss along with the gradients. So a recording holds this
  // draft back, and a training step makes the logits only once.
  Recorder& recorder = op.mesh().device().recorder();
  for (const Tensor& input : {head.x, head.weight, head.loss.targets}) restore(*input.buffer());
  const uint64_t draft = recorder.emit_draft([&] { head.emit(); });
  const DTensor sum = op.finish([head, draft](OpBackward& back) {
    const Tensor& grad_total = back.grad();
    const Operand grad_x = back.into(0), grad_weight = back.into(1);
    back.mesh().device().recorder().replace_draft(draft, head.loss.total,
                                                  [&] { head.emit(grad_total, grad_x, grad_weight); });
  })[0];
  return {sum, count_targets(targets)};
}

Loss cross_entropy(const DTensor& logits, const DTensor& targets) {
  OpCall op("cross_entropy", {"t v, t -> "}, {rows_for("cross_entropy", logits, targets), flatten(targets)});
  op.common_type({0});
  const LossShard loss(op, 1, {0, 1});
  const Range rows{0, loss.targets.rows()};
  const Tensor in = op.input(0), statistics = loss.gather_statistics(in, rows), losses = loss.new_losses();
  loss.emit_rows(in, rows, statistics, losses);
  loss.emit_total(losses);
  const DTensor sum = op.finish([=](OpBackward& back) {
    const Tensor grad_logits = back.scratch(0, in.dtype());
    loss.emit_rows(in, rows, statistics, loss.new_losses(), back.grad(), grad_logits);
    back.pass(0, grad_logits);
  })[0];
  return {sum, count_targets(targets)};
}

Loss mse_loss(const DTensor& prediction, const DTensor& target) {
  check(prediction.shape() == target.shape(), "mse_loss: the prediction is {}, but the target {}.",
        to_string(prediction.shape()), to_string(target.shape()));
  const DTensor wide = cast(prediction, DType::f32), error = wide - cast(target, DType::f32);
  return {sum(error * error), scalar(error.mesh(), static_cast<float>(product(error.shape())))};
}

DTensor Loss::mean() const { return sum / count; }

}  // namespace weft
