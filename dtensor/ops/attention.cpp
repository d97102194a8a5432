#include "weft/dtensor/ops/attention.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "weft/dtensor/op.h"
#include "weft/runtime/error.h"

namespace weft {
namespace {

int64_t count_heads(std::string_view op, const DTensor& x, int64_t seq, int64_t head_dim) {
  check(x.ndim() == 2 && seq > 0 && head_dim > 0 && x.shape()[0] % seq == 0 && x.shape()[1] > 0 &&
            x.shape()[1] % head_dim == 0,
        "{}: {} is not [sequences * {}, heads * {}].", op, to_string(x.shape()), seq, head_dim);
  return x.shape()[1] / head_dim;
}

/// Of one of attention's matrix products: two in the forward pass, and four in the backward.
double product_flops(const Tensor& q, const AttentionSettings& settings) {
  const auto seq = static_cast<double>(settings.seq);
  const double window = settings.window > 0 ? std::min(static_cast<double>(settings.window), seq) : seq;
  const double mean_keys = settings.causal ? window * (1 - window / (2 * seq)) : seq;
  return 2 * static_cast<double>(q.size()) * mean_keys;
}

/// True for tensors in different buffers, and for different columns of one matrix.
bool lie_apart(const Tensor& a, const Tensor& b) {
  if (a.buffer() != b.buffer()) return true;
  if (a.byte_offset() > b.byte_offset()) return lie_apart(b, a);
  const int64_t distance = static_cast<int64_t>(b.byte_offset() - a.byte_offset()) / size_of(a.dtype());
  return a.stride() == b.stride() && a.cols() <= distance && distance + b.cols() <= a.stride();
}

/// Whether the op may overwrite its parts of q and k, if the caller has given them up.
bool can_rotate_in_place(const OpCall& op, const DTensor& q, const DTensor& k) {
  // The CPU's kernels rotate for free, as they pack their operands.
  if (op.mesh().device().kind() == DeviceKind::cpu) return false;
  // A gathered copy is dropped after the forward pass, and would come back unrotated.
  if (op.input(0).buffer() != q.to_local().buffer() || op.input(1).buffer() != k.to_local().buffer()) return false;
  return lie_apart(op.input(0), op.input(1)) && lie_apart(op.input(0), op.input(2)) &&
         lie_apart(op.input(1), op.input(2));
}

/// With one instruction, if the two are neighbours in a joint projection.
void rotate_in_place(const DeviceMesh& mesh, const Tensor& q, const Tensor& k, const Tensor& table, bool inverse) {
  std::vector parts{q, k};
  if (const Tensor both = Tensor::join_columns(parts)) parts = {both};
  for (const Tensor& part : parts) {
    emit_kernel(mesh, inverse ? "rotate.backward" : "rotate", &Kernels::rope,
                {.x = part, .table = table, .out = write_to(part)}, {.inverse = inverse});
  }
}

}  // namespace

Rope::Rope(int64_t head_dim, double theta) {
  check(head_dim > 0 && head_dim % 2 == 0, "Rope: the head size must be even, not {}.", head_dim);
  for (int64_t i = 0; i < head_dim; i += 2) {
    frequencies_.push_back(std::pow(theta, -static_cast<double>(i) / static_cast<double>(head_dim)));
  }
}

const Tensor& Rope::table(Device& device, int64_t seq) const {
  Tensor& table = (*tables_)[seq];
  if (table) return table;
  std::vector<float> values;
  values.reserve(seq * head_dim());
  for (int64_t index = 0; index < seq; ++index) {
    const auto position = static_cast<double>(index);
    for (const double frequency : frequencies_) values.push_back(static_cast<float>(std::cos(position * frequency)));
    for (const double frequency : frequencies_) values.push_back(static_cast<float>(std::sin(position * frequency)));
  }
  return table = Tensor::from_values(device, {seq, head_dim()}, values);
}

DTensor rotate(const DTensor& x, const Rope& rope, int64_t seq) {
  OpCall op(
      "rotate",
      {.factors = "t h -> t h", .blocks = {{'h', count_heads("rotate", x, seq, rope.head_dim())}}, .linear = true},
      {x});
  const Tensor& table = rope.table(op.mesh().device(), seq);
  op.note_constant(static_cast<double>(seq));
  const int64_t first_token = op.input_range(0, 0).begin;
  emit_kernel(op.mesh(), "rotate", &Kernels::rope, {op.input(0), table, write_to(op.output(0, op.common_type({0})))},
              RopeOptions{first_token});
  return op.finish([table, first_token](OpBackward& back) {
    const Tensor grad_x = back.scratch(0, back.grad().dtype());
    emit_kernel(back.mesh(), "rotate.backward", &Kernels::rope, {back.grad(), table, write_to(grad_x)},
                RopeOptions{first_token, true});
    back.pass(0, grad_x);
  })[0];
}

DTensor attention(const DTensor& q, const DTensor& k, const DTensor& v, const AttentionSettings& settings) {
  const int64_t seq = settings.seq, head_dim = settings.head_dim;
  const int64_t heads = count_heads("attention", q, seq, head_dim),
                kv_heads = count_heads("attention", k, seq, head_dim);
  check(heads % kv_heads == 0 && k.shape() == v.shape() && k.shape()[0] == q.shape()[0],
        "attention: k {} and v {} must have the tokens of q {}, and a number of heads that divides its {}.",
        to_string(k.shape()), to_string(v.shape()), to_string(q.shape()), heads);
  check(!settings.rope || settings.rope->head_dim() == head_dim, "attention: the Rope is not for heads of size {}.",
        head_dim);

  int64_t head_shards = 1;
  for (const Split& split : q.layout().dims[1]) head_shards *= q.mesh().shape()[split.axis].size;
  const bool split_kv = kv_heads % head_shards == 0;
  OpCall op("attention",
            {.factors = split_kv ? "t h, t h, t h -> t h" : "t h, t _, t _ -> t h",
             .blocks = {{'t', q.shape()[0] / seq}, {'h', split_kv ? kv_heads : heads}}},
            {q, k, v});

  const AttentionOptions options{.seq = seq,
                                 .head_dim = head_dim,
                                 .group = heads / kv_heads,
                                 .first_head = op.input_range(0, 1).begin / head_dim,
                                 .first_kv_head = op.input_range(1, 1).begin / head_dim,
                                 .causal = settings.causal,
                                 .window = settings.window};
  const std::array in{op.input(0), op.input(1), op.input(2)};
  const Tensor table = settings.rope ? settings.rope->table(op.mesh().device(), seq) : Tensor{};
  const Tensor out = op.output(0, op.common_type({0, 1, 2}));
  const Tensor log_sum_exp = Tensor::empty(op.mesh().device(), {out.rows(), out.cols() / head_dim}, DType::f32);
  const double flops = product_flops(in[0], settings);
  const bool in_place = table && settings.in_place && can_rotate_in_place(op, q, k);
  if (in_place) rotate_in_place(op.mesh(), in[0], in[1], table, false);
  const Tensor kernel_table = in_place ? Tensor{} : table;
  emit_kernel(op.mesh(), {"attention", InstructionKind::attention, 2 * flops}, &Kernels::attention,
              {.q = in[0],
               .k = in[1],
               .v = in[2],
               .rope_table = kernel_table,
               .out = write_to(out),
               .log_sum_exp = write_to(log_sum_exp)},
              options);

  return op.finish([=](OpBackward& back) {
    const std::array grads{back.scratch(0, out.dtype()), back.scratch(1, out.dtype()), back.scratch(2, out.dtype())};
    emit_kernel(back.mesh(), {"attention.backward", InstructionKind::attention, 4 * flops},
                &Kernels::attention_backward,
                {.grad_out = back.grad(),
                 .q = in[0],
                 .k = in[1],
                 .v = in[2],
                 .rope_table = kernel_table,
                 .out = out,
                 .log_sum_exp = log_sum_exp,
                 .grad_q = write_to(grads[0]),
                 .grad_k = write_to(grads[1]),
                 .grad_v = write_to(grads[2])},
                options);
    if (in_place) rotate_in_place(back.mesh(), grads[0], grads[1], table, true);
    for (size_t i = 0; i < grads.size(); ++i) back.pass(i, grads[i]);
  })[0];
}

}  // namespace weft
