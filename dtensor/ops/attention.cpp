#include "weft/dtensor/ops/attention.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <complex>

#include "weft/dtensor/op.h"
#include "weft/dtensor/ops/head_exchange.h"
#include "weft/dtensor/ops/reshape.h"
#include "weft/runtime/error.h"

namespace weft {
namespace {

int64_t count_heads(std::string_view op, const DTensor& x, int64_t seq, int64_t head_dim) {
  check(x.ndim() == 2 && seq > 0 && head_dim > 0 && x.shape()[0] % seq == 0 && x.shape()[1] > 0 &&
            x.shape()[1] % head_dim == 0,
        "{}: {} is not [sequences * {}, heads * {}].", op, detail::describe_shape(x), seq, head_dim);
  return x.shape()[1] / head_dim;
}

/// Throws unless `x` is null or has an i32 for each of the `tokens` or, if that is allowed, for each sample.
void check_indices(std::string_view op, std::string_view name, const DTensor& x, int64_t tokens, int64_t seq,
                   bool per_sample) {
  if (!x) return;
  const int64_t samples = tokens / seq;
  const bool fits =
      x.shape() == Shape{tokens} || x.shape() == Shape{samples, seq} || (per_sample && x.shape() == Shape{samples});
  check(fits && x.dtype() == DType::i32,
        "{}: {} is {} {}, but must be i32 [{}] or [{}, {}], with a value for each token{}.", op, name,
        name_of(x.dtype()), detail::describe_shape(x), tokens, samples, seq,
        per_sample ? fmt::format(", or [{}], with one for each sample", samples) : "");
}

/// Returns the options for all heads, after checking the operands against the settings.
AttentionOptions checked_options(const DTensor& q, const DTensor& k, const DTensor& v,
                                 const AttentionSettings& settings) {
  const int64_t seq = settings.seq, head_dim = settings.head_dim;
  const int64_t key_seq = settings.key_seq != 0 ? settings.key_seq : seq;
  const int64_t heads = count_heads("attention", q, seq, head_dim),
                kv_heads = count_heads("attention", k, key_seq, head_dim);
  const int64_t tokens = q.shape()[0];
  check(heads % kv_heads == 0 && k.shape() == v.shape(),
        "attention: k {} and v {} must have one shape, with a number of heads that divides the {} of q {}.",
        detail::describe_shape(k), detail::describe_shape(v), heads, detail::describe_shape(q));
  check(k.shape()[0] / key_seq == tokens / seq,
        "attention: q {} has {} samples of {} tokens, but k {} has {} of {}; set key_seq to the number of keys in a "
        "sample.",
        detail::describe_shape(q), tokens / seq, seq, detail::describe_shape(k), k.shape()[0] / key_seq, key_seq);
  check(!settings.rope || settings.rope->head_dim() == head_dim, "attention: the Rope is not for heads of size {}.",
        head_dim);
  check(key_seq == seq || (!settings.rope && !settings.positions),
        "attention: rope and positions need as many keys as queries, not {} and {}; call rotate on q and k, and mask "
        "with first_key and end_key.",
        key_seq, seq);
  const auto scale = static_cast<float>(settings.scale);
  check(settings.scale == 0 || (scale > 0 && std::isnormal(scale)),
        "attention: the scale must be positive and finite, or 0 for 1 / sqrt(head_dim), not {}.", settings.scale);
  check_indices("attention", "first_key", settings.first_key, tokens, seq, true);
  check_indices("attention", "end_key", settings.end_key, tokens, seq, true);
  check_indices("attention", "positions", settings.positions, tokens, seq, false);
  return {.seq = seq,
          .head_dim = head_dim,
          .group = heads / kv_heads,
          .causal = settings.causal,
          .window = settings.window,
          .scale = scale,
          .key_seq = key_seq};
}

/// This rank's part of an optional input, as a matrix with `rows`. An empty part is still an operand: otherwise the
/// collectives that led to it would be dead code on this rank alone.
Tensor indices_of(const OpCall& op, size_t input, int64_t rows) {
  const Tensor local = op.input(input);
  return local ? contiguous(op.mesh(), local).reshape({rows, rows > 0 ? local.size() / rows : 1}) : Tensor{};
}

/// Of one of attention's matrix products: two in the forward pass, and four in the backward. Masks that are tensors
/// aren't known yet, and count as if they removed nothing.
double product_flops(const Tensor& q, const AttentionOptions& options) {
  const auto seq = static_cast<double>(options.seq), keys = static_cast<double>(options.keys());
  // The area of the causal band, in the rows whose own keys are the first `count`.
  const auto band = [&](double count) {
    const double width = options.window > 0 ? std::min(static_cast<double>(options.window), count) : count;
    return width * (count - width / 2);
  };
  const double mean_keys = options.causal ? (band(keys) - band(std::max(keys - seq, 0.0))) / seq : keys;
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
bool can_overwrite(const OpCall& op, const DTensor& q, const DTensor& k) {
  // A gathered copy is dropped after the forward pass, and would come back unrotated.
  if (op.input(0).buffer() != q.to_local().buffer() || op.input(1).buffer() != k.to_local().buffer()) return false;
  return lie_apart(op.input(0), op.input(1)) && lie_apart(op.input(0), op.input(2)) &&
         lie_apart(op.input(1), op.input(2));
}

/// With one instruction, if the two are neighbours in a joint projection.
void rotate_in_place(const DeviceMesh& mesh, const Tensor& q, const Tensor& k, const Tensor& table,
                     const Tensor& positions, bool inverse) {
  std::vector parts{q, k};
  if (const Tensor both = Tensor::join_columns(parts)) parts = {both};
  for (const Tensor& part : parts) {
    emit_kernel(mesh, inverse ? "rotate.backward" : "rotate", &Kernels::rope,
                {.x = part, .table = table, .positions = positions, .out = write_to(part)}, {.inverse = inverse});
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
  table = Tensor::zeros(device, {seq, head_dim()}, DType::f32);
  // Each block of positions is the first block, turned by its own first angle. For a million positions, that takes a
  // small part of the time and of the host's memory that a sine and a cosine for each entry would.
  constexpr int64_t kBlock = 1024;
  const auto pairs = std::ssize(frequencies_);
  const auto turns_at = [&](int64_t position, double length, std::vector<std::complex<double>>& turns) {
    for (const double frequency : frequencies_)
      turns.push_back(std::polar(length, static_cast<double>(position) * frequency));
  };
  std::vector<std::complex<double>> first_block;
  for (int64_t position = 0; position < std::min(seq, kBlock); ++position) turns_at(position, magnitude_, first_block);
  std::vector<float> values;
  for (int64_t begin = 0; begin < seq; begin += kBlock) {
    const Range block{begin, std::min(begin + kBlock, seq)};
    std::vector<std::complex<double>> offset;
    turns_at(begin, 1, offset);
    values.resize(block.size() * head_dim());
    for (int64_t row = 0; row < block.size(); ++row) {
      for (int64_t pair = 0; pair < pairs; ++pair) {
        const std::complex<double> turn = first_block[row * pairs + pair] * offset[pair];
        values[row * head_dim() + pair] = static_cast<float>(turn.real());
        values[row * head_dim() + pairs + pair] = static_cast<float>(turn.imag());
      }
    }
    table.slice(block).set_values(values);
  }
  return table;
}

DTensor rotate(const OpArgument& x, const Rope& rope, int64_t seq, const DTensor& positions) {
  const int64_t heads = count_heads("rotate", x, seq, rope.head_dim());
  check_indices("rotate", "positions", positions, x.shape()[0], seq, false);
  OpCall op("rotate", {.factors = "t h, t -> t h", .blocks = {{'h', heads}}, .optional = {1}, .linear = !positions},
            {x, positions ? flatten(positions) : DTensor{}});
  const Tensor& table = rope.table(op.mesh().device(), seq);
  op.note_constant(static_cast<double>(seq));
  const Range tokens = op.input_range(0, 0);
  const Tensor column = indices_of(op, 1, tokens.size());
  emit_kernel(op.mesh(), "rotate", &Kernels::rope,
              {op.input(0), table, column, write_to(op.output(0, op.common_type({0})))}, RopeOptions{tokens.begin});
  return op.finish([table, column, tokens](OpBackward& back) {
    const Tensor grad_x = back.scratch(0, back.grad().dtype());
    emit_kernel(back.mesh(), "rotate.backward", &Kernels::rope, {back.grad(), table, column, write_to(grad_x)},
                RopeOptions{tokens.begin, true});
    back.pass(0, grad_x);
  })[0];
}

DTensor attention(const OpArgument& q, const DTensor& k, const DTensor& v, const AttentionSettings& settings) {
  AttentionOptions options = checked_options(q, k, v, settings);
  const int64_t seq = options.seq, head_dim = options.head_dim;
  const int64_t heads = q.shape()[1] / head_dim, kv_heads = heads / options.group;

  int64_t head_shards = 1;
  for (const Split& split : q.layout().dims[1]) head_shards *= q.mesh().shape()[split.axis].size;
  const bool split_kv = kv_heads % head_shards == 0;
  // The blocks of the factor t are samples, so it is the first dimension of every input, whatever its length.
  const auto letters = [](const DTensor& indices) { return indices && indices.ndim() == 2 ? "t _" : "t"; };
  const Signature signature{
      .factors = fmt::format("t h, {0}, {0}, {1}, {2}, {3} -> t h", split_kv ? "t h" : "t _",
                             letters(settings.first_key), letters(settings.end_key), letters(settings.positions)),
      .blocks = {{'t', q.shape()[0] / seq}, {'h', split_kv ? kv_heads : heads}},
      .optional = {3, 4, 5}};
  const std::vector<DTensor> inputs{q, k, v, settings.first_key, settings.end_key, settings.positions};
  const std::vector<Split> traded = detail::splits_within_samples(q, seq);
  OpCall op("attention", detail::propagate_around(traded, signature, inputs), inputs);
  op.note_constant(settings.scale);
  const DType dtype = op.common_type({0, 1, 2});

  const detail::HeadExchange exchange(op, traded.size(), head_dim, options.group);
  const std::vector<Tensor> in = exchange.to_heads({{op.input(0)}, {op.input(1), true}, {op.input(2), true}});
  options.first_head = exchange.query_heads().begin;
  options.first_kv_head = exchange.kv_heads().begin;
  const int64_t tokens = in[0].rows();
  const Tensor first_key = indices_of(op, 3, tokens / seq), end_key = indices_of(op, 4, tokens / seq);
  const Tensor positions = indices_of(op, 5, tokens);
  const Tensor table = settings.rope ? settings.rope->table(op.mesh().device(), seq) : Tensor{};
  const Tensor out = exchange ? Tensor::empty(op.mesh().device(), in[0].shape(), dtype) : op.output(0, dtype);
  const Tensor log_sum_exp = Tensor::empty(op.mesh().device(), {out.rows(), out.cols() / head_dim}, DType::f32);
  const double flops = product_flops(in[0], options);
  // The CPU's kernels rotate for free, as they pack their operands. What an exchange has delivered is the op's own.
  const bool in_place = table && op.mesh().device().kind() != DeviceKind::cpu &&
                        (exchange || (settings.in_place && can_overwrite(op, q, k)));
  if (in_place) rotate_in_place(op.mesh(), in[0], in[1], table, positions, false);
  const Tensor kernel_table = in_place ? Tensor{} : table;
  emit_kernel(op.mesh(), {"attention", InstructionKind::attention, 2 * flops}, &Kernels::attention,
              {.q = in[0],
               .k = in[1],
               .v = in[2],
               .rope_table = kernel_table,
               .first_key = first_key,
               .end_key = end_key,
               .positions = positions,
               .out = write_to(out),
               .log_sum_exp = write_to(log_sum_exp)},
              options);
  if (exchange) exchange.to_tokens({{.local = out, .destination = op.output(0, dtype)}});

  return op.finish([=](OpBackward& back) {
    const Tensor grad_out = exchange.to_heads({{back.grad()}})[0];
    std::array<Tensor, 3> grads;
    for (size_t i = 0; i < grads.size(); ++i)
      grads[i] = exchange ? Tensor::empty(out.device(), in[i].shape(), dtype) : back.scratch(i, dtype);
    emit_kernel(back.mesh(), {"attention.backward", InstructionKind::attention, 4 * flops},
                &Kernels::attention_backward,
                {.grad_out = grad_out,
                 .q = in[0],
                 .k = in[1],
                 .v = in[2],
                 .rope_table = kernel_table,
                 .first_key = first_key,
                 .end_key = end_key,
                 .positions = positions,
                 .out = out,
                 .log_sum_exp = log_sum_exp,
                 .grad_q = write_to(grads[0]),
                 .grad_k = write_to(grads[1]),
                 .grad_v = write_to(grads[2])},
                options);
    if (in_place) rotate_in_place(back.mesh(), grads[0], grads[1], table, positions, true);
    std::vector<detail::HeadExchange::Part> to_return;
    for (size_t i = 0; i < grads.size() && exchange; ++i) {
      if (!back.needs(i)) continue;
      to_return.push_back({grads[i], i > 0, back.scratch(i, dtype)});
      grads[i] = to_return.back().destination;
    }
    exchange.to_tokens(to_return);
    for (size_t i = 0; i < grads.size(); ++i) back.pass(i, grads[i]);
  })[0];
}

}  // namespace weft
