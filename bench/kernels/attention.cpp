// Attention in both directions, with each kind of mask.

#include <fmt/format.h>

#include "kernels/cases.h"
#include "weft/kernels/attention_mask.h"

namespace weft::bench {
namespace {

/// One kind of attention, on sequences that all have the same masks.
struct AttentionForm {
  std::string name;
  AttentionOptions options;
  std::vector<int32_t> positions;  ///< Of one sequence, if it is packed.
  int32_t end_key = 0;             ///< If the keys are padded.
};

/// The positions of `seq` tokens in documents whose lengths are spread evenly from 1/2 to 3/2 of `mean`.
std::vector<int32_t> documents_of(int64_t seq, int32_t mean) {
  std::vector<int32_t> positions;
  for (int32_t document = 0; std::ssize(positions) < seq; ++document) {
    for (int32_t i = 0; i <= mean / 2 + document * 79 % mean; ++i) positions.push_back(i);
  }
  positions.resize(seq);
  return positions;
}

/// How many pairs of a query and a key the masks leave in one sequence.
double pairs_in(AttentionForm form) {
  const auto column = [](int32_t* data, int64_t rows) {
    return View{rows > 0 ? data : nullptr, rows, 1, 1, DType::i32};
  };
  const formulas::KeyLimits limits{.end_key = column(&form.end_key, form.end_key > 0 ? 1 : 0),
                                   .positions = column(form.positions.data(), std::ssize(form.positions))};
  int64_t pairs = 0;
  for (int64_t query = 0; query < form.options.seq; ++query) {
    const formulas::Interval keys = limits.keys_seen_by(form.options, 0, query);
    pairs += keys.end - keys.begin;
  }
  return static_cast<double>(pairs);
}

void add_form(const CaseList& list, AttentionForm form) {
  form.options.group = 2;
  const AttentionOptions options = form.options;
  const int64_t seq = options.seq, head_dim = options.head_dim, sequences = ceil_div(list.sizes.tokens, seq);
  const int64_t tokens = sequences * seq, kv_heads = ceil_div(list.sizes.hidden, 2 * head_dim);
  for (const bool backward : {false, true}) {
    list.add(fmt::format("{}attention{}/seq{}/head{}", form.name, backward ? "_backward" : "", seq, head_dim),
             [=](Operands& make) {
               const auto queries = [&] { return make.matrix(tokens, 2 * kv_heads * head_dim); };
               const auto keys = [&] { return make.matrix(sequences * options.keys(), kv_heads * head_dim); };
               const View q = queries(), out = queries(), grad_out = queries(), grad_q = queries();
               const View k = keys(), v = keys(), grad_k = keys(), grad_v = keys();
               const View table = options.keys() == seq ? make.matrix(seq, head_dim, DType::f32) : View{};
               const View sums = make.positive(tokens, 2 * kv_heads);
               std::vector<int32_t> rows;
               for (int64_t i = 0; i < sequences; ++i)
                 rows.insert(rows.end(), form.positions.begin(), form.positions.end());
               const View positions = make.column(rows);
               const View end_key = make.column(std::vector(form.end_key > 0 ? sequences : 0, form.end_key));
               const auto call = [=](Kernels& kernels) {
                 backward ? kernels.attention_backward({.grad_out = grad_out,
                                                        .q = q,
                                                        .k = k,
                                                        .v = v,
                                                        .rope_table = table,
                                                        .end_key = end_key,
                                                        .positions = positions,
                                                        .out = out,
                                                        .log_sum_exp = sums,
                                                        .grad_q = grad_q,
                                                        .grad_k = grad_k,
                                                        .grad_v = grad_v},
                                                       options)
                          : kernels.attention({.q = q,
                                               .k = k,
                                               .v = v,
                                               .rope_table = table,
                                               .end_key = end_key,
                                               .positions = positions,
                                               .out = out,
                                               .log_sum_exp = sums},
                                              options);
               };
               // Two products forward and five backward, on the pairs that the masks leave.
               return Work{.call = call,
                           .flops = (backward ? 10.0 : 4.0) * static_cast<double>(sequences * q.cols) * pairs_in(form)};
             });
  }
}

void add_attention(const CaseList& list, int64_t seq, int64_t head_dim) {
  add_form(list, {.options = {seq, head_dim}});
}

/// All have as many queries as "attention/seq2048/head64", so their times show what the masks save.
void add_attention_forms(const CaseList& list) {
  add_form(list, {"documents_", {.seq = 2048, .head_dim = 64}, documents_of(2048, 256)});
  add_form(list, {"padding_", {.seq = 2048, .head_dim = 64}, std::vector<int32_t>(2048)});
  add_form(list, {.name = "encoder_", .options = {.seq = 256, .head_dim = 64, .causal = false}, .end_key = 203});
  add_form(list, {"cross_", {.seq = 256, .head_dim = 64, .causal = false, .key_seq = 1024}});
  add_form(list, {"window_", {.seq = 2048, .head_dim = 256, .window = 512, .scale = 0.05F}});
}

}  // namespace

void add_attention_cases(const CaseList& list) {
  add_attention(list, std::min<int64_t>(list.sizes.tokens, 256), 64);
  for (const int64_t head_dim : {32, 128}) add_attention(list, std::min<int64_t>(list.sizes.tokens, 1024), head_dim);
  if (list.sizes.tokens >= 2048) {
    add_attention(list, 2048, 64);
    add_attention_forms(list);
  }
}

}  // namespace weft::bench
