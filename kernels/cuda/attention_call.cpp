#include "weft/kernels/cuda/attention_call.h"

#include <algorithm>
#include <cmath>

#include "weft/kernels/row_formulas.h"
#include "weft/runtime/error.h"

namespace weft::detail::cuda {
namespace {

void run_own_attention(const Queue& queue, const Attention& a) {
  a.grad_out ? attention_backward(queue, a) : attention(queue, a);
}

/// A row for each head of each sequence.
View statistics_of(const Attention& a) {
  return {a.log_sum_exp, a.sequences() * a.heads(), a.options.seq, a.options.seq, DType::f32};
}

/// The last sequence of the last KV head that is read, with its query heads. Finding them takes every stride.
Attention last_group_of(const Attention& a) {
  const int64_t seq = a.options.seq, dim = a.options.head_dim;
  const int64_t kv_head = formulas::kv_head_of(a.options, a.heads() - 1);
  const int64_t first_head = formulas::heads_reading(a.options, kv_head, a.heads()).begin;
  const int64_t heads = a.heads() - first_head;
  const auto narrow = [&](View& view, int64_t first, int64_t count) {
    if (!view) return;
    const int64_t rows = view.rows / a.sequences(), offset = (view.rows - rows) * view.stride + first;
    view = {view.row<std::byte>(0) + offset * size_of(view.dtype), rows, count, view.stride, view.dtype};
  };
  Attention group = a;
  for (View* view : {&group.q, &group.out, &group.grad_out, &group.grad_q})
    narrow(*view, first_head * dim, heads * dim);
  for (View* view : {&group.k, &group.v, &group.grad_k, &group.grad_v}) narrow(*view, kv_head * dim, dim);
  for (View* view : {&group.limits.first_key, &group.limits.end_key, &group.limits.positions})
    narrow(*view, 0, view->cols);
  group.log_sum_exp += (a.sequences() * a.heads() - heads) * seq;
  group.options.group = heads;
  group.options.first_head = group.options.first_kv_head = 0;
  return group;
}

/// Points the limits that `a` has at made-up ones in the trial's memory. Their documents and ranges begin and end
/// inside tiles, leave out whole tiles, and leave some queries with no key.
void make_up_limits(Attention& a, Trial& trial) {
  const int64_t seq = a.options.seq, keys = a.options.keys();
  const auto make_up = [&](View& view, const auto& value_at) {
    if (!view) return;
    const int64_t each = view.size() / a.sequences();
    std::vector<int32_t> values(view.size());
    for (int64_t i = 0; i < view.size(); ++i) values[i] = static_cast<int32_t>(value_at(i % each));
    view = trial.upload(view.rows, view.cols, values);
  };
  make_up(a.limits.first_key, [&](int64_t query) { return query % 29 == 28 ? keys : (query + keys / 2) / 5; });
  make_up(a.limits.end_key, [&](int64_t query) { return keys - (query % 3 + 1) * keys / 7; });
  make_up(a.limits.positions, [&](int64_t token) { return token < seq - seq / 8 ? token % (seq / 3 + 2) : 0; });
}

class AttentionCall final : public Call {
 public:
  AttentionCall(CudnnAttention* cudnn, const Attention& operands) : cudnn_(cudnn), a_(operands) {}

  std::string describe() const override {
    const AttentionOptions& options = a_.options;
    std::string text = fmt::format("attention{}(seq {}, head size {}, group {}", a_.grad_out ? "_backward" : "",
                                   options.seq, options.head_dim, options.group);
    const int64_t skipped = options.first_head - options.first_kv_head * options.group;
    if (skipped != 0) text += fmt::format(" from head {}", skipped);
    if (!options.causal) text += ", not causal";
    if (options.window > 0) text += fmt::format(", window {}", options.window);
    if (options.scale > 0) text += fmt::format(", scale {}", options.scale);
    const auto add = [&](const char* name, const View& view) {
      if (view) text += fmt::format(", {} {}", name, cuda::describe(view));
    };
    add("q", a_.q);
    add("k", a_.k);
    add("v", a_.v);
    add("first_key", a_.limits.first_key);
    add("end_key", a_.limits.end_key);
    add("positions", a_.limits.positions);
    add("out", a_.out);
    add("log_sum_exp", statistics_of(a_));
    add("grad_out", a_.grad_out);
    add("grad_q", a_.grad_q);
    add("grad_k", a_.grad_k);
    add("grad_v", a_.grad_v);
    return text + ")";
  }

  std::vector<Source> candidates(Queue queue, bool /*checked*/) const override {
    if (cudnn_ == nullptr || !cudnn_->is_meant_for(queue, a_)) return {};
    return {Source::cudnn};
  }

  std::string refusal(Queue queue, Source /*source*/) const override { return cudnn_->refusal(queue, a_); }

  void launch(Queue queue, Source source, int* /*stalled*/) const override {
    source == Source::cudnn ? cudnn_->run(queue, a_) : run_own_attention(queue, a_);
  }

  // The independent path is our attention in f32, which doesn't use the tensor cores. It can therefore judge our
  // attention in bf16 as well as cuDNN's, and a fault of ours is never taken for one of cuDNN's.
  std::unique_ptr<Call> stage(Queue queue, Trial& trial) const override {
    if (a_.q.dtype == DType::f32 || a_.q.size() == 0) return nullptr;
    Attention a = a_;
    View statistics = statistics_of(a);
    trial.relocate({&a.q, &a.k, &a.v, &a.out, &statistics, &a.grad_out, &a.grad_q, &a.grad_k, &a.grad_v});
    a.log_sum_exp = statistics.row<float>(0);
    for (const View& view : {a.k, a.v, a.out, a.grad_out}) trial.randomize(view);
    // Whatever the scale is, the scores then have a deviation of 1.
    trial.randomize(a.q, formulas::score_scale({.head_dim = a.options.head_dim}) / formulas::score_scale(a.options));
    make_up_limits(a, trial);

    const Attention sample = last_group_of(a);
    const auto like = [&](const View& view) { return trial.allocate(view.rows, view.cols); };
    Attention exact{.q = trial.copy_as_f32(sample.q),
                    .k = trial.copy_as_f32(sample.k),
                    .v = trial.copy_as_f32(sample.v),
                    .out = like(sample.out),
                    .log_sum_exp = like(statistics_of(sample)).row<float>(0),
                    .options = sample.options,
                    .limits = sample.limits};
    attention(queue, exact);

    const auto keys = static_cast<float>(a.options.keys());
    const Trial::Tolerance tolerance{Trial::kBf16Share, 1 / std::sqrt(keys)};
    if (a.grad_out) {
      // Outside the sample, the forward pass's results need only keep the gradients finite.
      map(queue, formulas::Fill{std::log(keys)}, {&statistics, 1});
      trial.copy(statistics_of(exact), statistics_of(sample));
      trial.copy(exact.out, sample.out);
      trial.copy(sample.out, exact.out);  // Both passes then start from the same rounded values.
      exact.grad_out = trial.copy_as_f32(sample.grad_out);
      exact.grad_q = like(sample.q);
      exact.grad_k = like(sample.k);
      exact.grad_v = like(sample.v);
      attention_backward(queue, exact);
      trial.expect("grad_q", a.grad_q, sample.grad_q, exact.grad_q, tolerance);
      trial.expect("grad_k", a.grad_k, sample.grad_k, exact.grad_k, tolerance);
      trial.expect("grad_v", a.grad_v, sample.grad_v, exact.grad_v, tolerance);
    } else {
      trial.expect("out", a.out, sample.out, exact.out, tolerance);
      trial.expect("log_sum_exp", statistics, statistics_of(sample), statistics_of(exact), {0x1p-8F, 1});
    }
    return std::make_unique<AttentionCall>(cudnn_, a);
  }

 private:
  CudnnAttention* cudnn_;
  Attention a_;
};

}  // namespace

void run_attention(Selector& selector, Queue queue, CudnnAttention* cudnn, Attention operands, const View& rope_table) {
  const AttentionOptions& options = operands.options;
  const int64_t longest = std::max(options.seq, options.keys());
  check(options.head_dim <= kMaxHeadDim && longest <= kMaxSeq,
        "attention: on CUDA a head has at most {} elements and a sequence {} tokens, not {} and {}; use the CPU.",
        kMaxHeadDim, kMaxSeq, options.head_dim, longest);

  // NVIDIA tests cuDNN with each gradient laid out like its tensor, and some releases have ignored other strides.
  const bool match_strides = cudnn != nullptr && operands.grad_out && operands.q.dtype == DType::bf16;
  const auto copy_if_needed = [&](View& in, const View& partner, const View& table) {
    const int64_t stride = match_strides ? partner.stride : in.cols;
    if (!table && (!match_strides || in.stride == stride)) return;
    View copy = queue.scratch(in.rows, stride, in.dtype);
    copy.cols = in.cols;
    if (!selector.rehearsing()) {
      table ? rope(queue, {.x = in, .table = table, .positions = operands.limits.positions, .out = copy}, {})
            : map(queue, formulas::Identity{}, std::array{in, copy});
    }
    in = copy;
  };
  copy_if_needed(operands.q, operands.grad_q, rope_table);
  copy_if_needed(operands.k, operands.grad_k, rope_table);
  copy_if_needed(operands.v, operands.grad_v, {});
  copy_if_needed(operands.grad_out, operands.out, {});

  selector.run(queue, AttentionCall(cudnn, operands));
  if (!rope_table || !operands.grad_out || selector.rehearsing()) return;
  for (const View& grad : {operands.grad_q, operands.grad_k}) {
    rope(queue, {.x = grad, .table = rope_table, .positions = operands.limits.positions, .out = grad},
         {.inverse = true});
  }
}

}  // namespace weft::detail::cuda
