#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <string_view>
#include <utility>

#include "weft/runtime/view.h"

// A kernel takes its operands as one aggregate, so that a call names them: `gemm({.a = x, .b = w, .out = y}, {})`.
// An operand that is left out is absent. The aggregate is a template, because kernels see Views, ops see Operands, and
// an instruction keeps a flat list.

/// Declares the fields of such an aggregate, whose element type is called T. `names()` and `flat()` list them in order.
#define WEFT_OPERANDS(...)                                                                    \
  T __VA_ARGS__;                                                                              \
  static std::span<const std::string_view> names() {                                          \
    static constexpr auto kNames =                                                            \
        ::weft::detail::split_names<::weft::detail::count_names(#__VA_ARGS__)>(#__VA_ARGS__); \
    return kNames;                                                                            \
  }                                                                                           \
  auto flat() const { return std::array{__VA_ARGS__}; }

namespace weft {
namespace detail {

constexpr size_t count_names(std::string_view list) { return std::count(list.begin(), list.end(), ',') + 1; }

/// The names in a list like "a, b, out".
template <size_t kCount>
constexpr std::array<std::string_view, kCount> split_names(std::string_view list) {
  std::array<std::string_view, kCount> names;
  for (std::string_view& name : names) {
    name = list.substr(0, list.find(','));
    list.remove_prefix(std::min(list.size(), name.size() + 2));
  }
  return names;
}

}  // namespace detail

/// The inverse of `flat()`. `list` must have an element for each field.
template <template <class> class Operands, class T>
Operands<T> from_flat(std::span<const T> list) {
  return [&]<size_t... i>(std::index_sequence<i...>) {
    return Operands<T>{list[i]...};
  }(std::make_index_sequence<std::tuple_size_v<decltype(Operands<T>{}.flat())>>{});
}

template <class T = View>
struct UnaryOperands {
  WEFT_OPERANDS(in, out)
};

template <class T = View>
struct GemmOperands {
  WEFT_OPERANDS(a, b, bias, out, live_rows)
};

template <class T = View>
struct NormOperands {
  WEFT_OPERANDS(x, residual, weight, bias, total, out, means, inverse_rms)
};

template <class T = View>
struct NormBackwardOperands {
  WEFT_OPERANDS(grad_out, x, weight, means, inverse_rms, grad_x, grad_weight)
};

template <class T = View>
struct RopeOperands {
  WEFT_OPERANDS(x, table, positions, out)
};

template <class T = View>
struct AttentionOperands {
  WEFT_OPERANDS(q, k, v, rope_table, first_key, end_key, positions, out, log_sum_exp)
};

template <class T = View>
struct AttentionBackwardOperands {
  WEFT_OPERANDS(grad_out, q, k, v, rope_table, first_key, end_key, positions, out, log_sum_exp, grad_q, grad_k, grad_v)
};

template <class T = View>
struct EmbeddingOperands {
  WEFT_OPERANDS(ids, table, out)
};

template <class T = View>
struct EmbeddingBackwardOperands {
  WEFT_OPERANDS(grad_out, ids, grad_table)
};

template <class T = View>
struct PackTargetsOperands {
  WEFT_OPERANDS(targets, packed, sources, places, count)
};

template <class T = View>
struct LogitStatisticsOperands {
  WEFT_OPERANDS(logits, targets, statistics)
};

template <class T = View>
struct CrossEntropyOperands {
  WEFT_OPERANDS(logits, targets, statistics, grad_loss, losses, grad_logits)
};

template <class T = View>
struct OutputOperands {
  WEFT_OPERANDS(out)
};

template <class T = View>
struct IndexedOperands {
  WEFT_OPERANDS(in, index, out)
};

template <class T = View>
struct TopkOperands {
  WEFT_OPERANDS(in, labels, keys, indices)
};

template <class T = View>
struct DropoutOperands {
  WEFT_OPERANDS(x, counter, samples, out)
};

template <class T = View>
struct SortByExpertOperands {
  WEFT_OPERANDS(choices, offsets, sources, places)
};

template <class T = View>
struct GroupedGemmOperands {
  WEFT_OPERANDS(a, b, offsets, out)
};

template <class T = View>
struct DispatchOperands {
  WEFT_OPERANDS(x, sources, offsets, out)
};

template <class T = View>
struct CombineOperands {
  WEFT_OPERANDS(rows, places, out)
};

template <class T = View>
struct ExpertSwiGluOperands {
  WEFT_OPERANDS(gate, up, weights, sources, offsets, out)
};

template <class T = View>
struct ExpertSwiGluBackwardOperands {
  WEFT_OPERANDS(grad_out, gate, up, weights, sources, offsets, grad_gate, grad_up, grad_weights, out)
};

template <class T = View>
struct LinearAddOperands {
  WEFT_OPERANDS(x, weight, bias, residual, out)
};

template <class T = View>
struct LinearSwiGluOperands {
  WEFT_OPERANDS(x, weights, biases, gate_up, out)
};

template <class T = View>
struct LinearSwiGluBackwardOperands {
  WEFT_OPERANDS(grad_out, weight, gate, up, grad_gate, grad_up)
};

}  // namespace weft
