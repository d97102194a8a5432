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

/// The sharding of an op that gives a loss for each row. Every shard of the vocabulary works out the whole loss, so
/// the result is replicated over those, where the signature alone would make it partial.
Sharding loss_sharding(const char* op, const Signature& signature, const std::vector<DTensor>& inputs) {
  Sharding sharding = propagate(op, signature, inputs);
  sharding.outputs[0].layout.partial = 0;
  return sharding;
}

Tensor as_column(const DeviceMesh& mesh, const Tensor& values) {
  return contiguous(mesh, values).reshape({values.size(), 1});
}

/// This rank's part of the vocabulary in a cross entropy.
struct LossShard {
  /// Dimension `dim` of input `input` runs over the vocabulary.
  LossShard(const OpCall& op, size_t input, size_t dim)
      : mesh(op.mesh()),
        shard{op.input_range(input, dim).begin, op.sharding().inputs[input].shape[dim]},
        vocabulary_splits(op.sharding().inputs[input].layout.dims[dim]) {}

  /// Of every vocabulary shard. There are none if this rank has the whole vocabulary, since the loss's kernel then
  /// finds them in the same pass.
  Tensor gather_statistics(const Tensor& logits, const Tensor& targets) const {
    if (vocabulary_splits.empty()) return {};
    const Tensor local = Tensor::empty(mesh.device(), {logits.rows(), 3}, DType::f32);
    emit_kernel(mesh, "logit_statistics", &Kernels::logit_statistics,
                {.logits = logits, .targets = targets, .statistics = write_to(local)}, shard);
    Move move{local, local.shape(), Layout::replicated(2), Layout::replicated(2)};
    for (const Split& split : vocabulary_splits) {
      move.from.dims[0].push_back({split.axis});
      move.shape[0] *= mesh.shape()[split.axis].size;
    }
    return relocate(mesh, move);
  }

  void emit(const CrossEntropyOperands<Operand>& operands) const {
    emit_kernel(mesh, "cross_entropy", &Kernels::cross_entropy, operands, shard);
  }

  DeviceMesh mesh;
  VocabularyShard shard;
  std::vector<Split> vocabulary_splits;
};

/// The rows whose targets count, moved to the front. Their number stays on the device, so the program is the same for
/// any targets.
struct LabelledRows {
  LabelledRows(const DeviceMesh& mesh, const Tensor& all_targets)
      : mesh(mesh),
        targets(Tensor::empty(mesh.device(), all_targets.shape(), DType::i32)),
        sources(Tensor::empty(mesh.device(), all_targets.shape(), DType::i32)),
        places(Tensor::empty(mesh.device(), all_targets.shape(), DType::i32)),
        count(Tensor::empty(mesh.device(), {}, DType::i32)) {
    emit_kernel(mesh, "pack_targets", &Kernels::pack_targets,
                {.targets = all_targets,
                 .packed = write_to(targets),
                 .sources = write_to(sources),
                 .places = write_to(places),
                 .count = write_to(count)});
  }

  /// Some of the `rows` that `matrix` has in the new order. Those behind the labelled ones are zeros.
  Tensor pack(const Tensor& matrix, Range rows) const {
    Tensor packed = Tensor::empty(mesh.device(), {rows.size(), matrix.cols()}, matrix.dtype());
    look_up("pack_rows", sources.slice(rows), matrix, packed);
    return packed;
  }

  /// Puts the labelled rows back where they were, with zeros between them.
  void unpack(const Tensor& packed, const Tensor& out) const { look_up("unpack_rows", places, packed, out); }

  void look_up(const char* name, const Tensor& ids, const Tensor& table, const Tensor& out) const {
    emit_kernel(mesh, name, &Kernels::embedding, {.ids = ids, .table = table, .out = write_to(out)},
                {.size = targets.rows() + 1});
  }

  DeviceMesh mesh;
  Tensor targets, sources, places, count;
};

/// This rank's part of a head and its loss.
struct ChunkedHead {
  LossShard loss;
  Tensor x, weight, targets, losses;

  /// Emits the losses and, given their gradient, those of x and the weight along with them.
  void emit(const Tensor& grad_losses = {}, const Tensor& grad_x = {}, Operand grad_weight = {}) const {
    const DeviceMesh& mesh = loss.mesh;
    Device& device = mesh.device();
    const LabelledRows labelled(mesh, targets);
    const Tensor packed_losses = Tensor::empty(device, targets.shape(), DType::f32);
    const Tensor packed_grad_x = grad_x ? Tensor::empty(device, x.shape(), x.dtype()) : Tensor{};

    const auto chunks = static_cast<int>(std::clamp<int64_t>(ceil_div(x.rows(), chunk_rows(device)), 1, kMostChunks));
    for (int chunk = 0; chunk < chunks; ++chunk, grad_weight.access = Access::accumulate) {
      const Range rows = Split{}.piece({0, x.rows()}, chunk, chunks);
      const auto multiply = [&](const char* name, const Tensor& a, const Tensor& b, const Operand& out,
                                GemmOptions options) {
        options.first_row = rows.begin;
        emit_kernel(mesh, gemm_label(name, rows.size(), weight.size()), &Kernels::gemm,
                    {.a = a, .b = b, .out = out, .live_rows = labelled.count}, options);
      };
      const Tensor inputs = labelled.pack(x, rows), labels = labelled.targets.slice(rows);
      const Tensor logits = Tensor::empty(device, {rows.size(), weight.rows()}, x.dtype());
      multiply("head", inputs, weight, write_to(logits), {.transpose_b = true});
      loss.emit({.logits = logits,
                 .targets = labels,
                 .statistics = loss.gather_statistics(logits, labels),
                 .grad_loss = grad_losses ? labelled.pack(grad_losses, rows) : Tensor{},
                 .losses = write_to(packed_losses.slice(rows)),
                 .grad_logits = write_to(grad_losses ? logits : Tensor{})});
      if (grad_x) multiply("head.grad_input", logits, weight, write_to(packed_grad_x.slice(rows)), {});
      if (grad_weight.tensor) multiply("head.grad_weight", logits, inputs, grad_weight, {.transpose_a = true});
    }
    labelled.unpack(packed_losses, losses);
    if (grad_x) labelled.unpack(packed_grad_x, grad_x);
  }
};

/// x as a matrix with a row for each target.
DTensor rows_for(std::string_view op, const DTensor& x, const DTensor& targets) {
  check(targets.dtype() == DType::i32, "{}: targets must be i32, not {}.", op, name_of(targets.dtype()));
  const int64_t rows = product(targets.shape());
  check(x.ndim() > 0 && product(std::span(x.shape()).first(x.ndim() - 1)) == rows,
        "{}: {} doesn't have one row for each of the targets {}.", op, describe_shape(x), describe_shape(targets));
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

/// A vector with the loss of each target.
DTensor head_losses(const char* name, const DTensor& x, const DTensor& weight, const DTensor& targets) {
  const std::vector inputs{rows_for(name, x, targets), weight, flatten(targets)};
  OpCall op(name, loss_sharding(name, {.factors = "t d, v d, t -> t", .whole = "d", .weights = {1}}, inputs), inputs);
  op.common_type({0, 1});
  const ChunkedHead head{LossShard(op, 1, 0), op.input(0), op.input(1), as_column(op.mesh(), op.input(2)),
                         as_column(op.mesh(), op.output(0, DType::f32))};
  // The backward pass makes the logits again, and gets the losses along with the gradients. So a recording holds this
  // draft back, and a training step makes the logits only once, unless the losses' gradient depends on them.
  Recorder& recorder = op.mesh().device().recorder();
  for (const Tensor& input : {head.x, head.weight, head.targets}) restore(*input.buffer());
  const uint64_t draft = recorder.emit_draft([&] { head.emit(); });
  return op.finish([head, draft](OpBackward& back) {
    const Tensor grad_losses = as_column(back.mesh(), back.grad());
    const Tensor grad_x = back.needs(0) ? back.scratch(0, head.x.dtype()) : Tensor{};
    const Operand grad_weight = back.into(1);
    back.mesh().device().recorder().replace_draft(draft, head.losses,
                                                  [&] { head.emit(grad_losses, grad_x, grad_weight); });
    back.pass(0, grad_x);
  })[0];
}

DTensor logit_losses(const char* name, const DTensor& logits, const DTensor& targets) {
  const std::vector inputs{rows_for(name, logits, targets), flatten(targets)};
  OpCall op(name, loss_sharding(name, {"t v, t -> t"}, inputs), inputs);
  op.common_type({0});
  const LossShard loss(op, 0, 1);
  const Tensor in = op.input(0), labels = as_column(op.mesh(), op.input(1));
  const Tensor statistics = loss.gather_statistics(in, labels), losses = as_column(op.mesh(), op.output(0, DType::f32));
  loss.emit({.logits = in, .targets = labels, .statistics = statistics, .losses = write_to(losses)});
  return op.finish([loss, in, labels, statistics](OpBackward& back) {
    const Tensor grad_logits = back.scratch(0, in.dtype());
    loss.emit({.logits = in,
               .targets = labels,
               .statistics = statistics,
               .grad_loss = as_column(back.mesh(), back.grad()),
               .losses = write_to(Tensor::empty(in.device(), labels.shape(), DType::f32)),
               .grad_logits = write_to(grad_logits)});
    back.pass(0, grad_logits);
  })[0];
}

}  // namespace

Loss linear_cross_entropy(const OpArgument& x, const DTensor& weight, const DTensor& targets) {
  return {sum(head_losses("linear_cross_entropy", x, weight, targets)), count_targets(targets)};
}

DTensor linear_cross_entropy_per_token(const OpArgument& x, const DTensor& weight, const DTensor& targets) {
  return reshape(head_losses("linear_cross_entropy_per_token", x, weight, targets), targets.shape());
}

Loss cross_entropy(const OpArgument& logits, const DTensor& targets) {
  return {sum(logit_losses("cross_entropy", logits, targets)), count_targets(targets)};
}

DTensor cross_entropy_per_token(const OpArgument& logits, const DTensor& targets) {
  return reshape(logit_losses("cross_entropy_per_token", logits, targets), targets.shape());
}

Loss mse_loss(const OpArgument& prediction, const DTensor& target) {
  check(prediction.shape() == target.shape(), "mse_loss: the prediction is {}, but the target {}.",
        describe_shape(prediction), describe_shape(target));
  const DTensor wide = cast(prediction, DType::f32), error = wide - cast(target, DType::f32);
  return {sum(error * error), scalar(error.mesh(), static_cast<float>(product(error.shape())))};
}

DTensor Loss::mean() const { return sum / count; }

}  // namespace weft
