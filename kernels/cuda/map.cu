#include <algorithm>
#include <utility>

#include "weft/kernels/cuda/grids.cuh"
#include "weft/kernels/cuda/launchers.h"

namespace weft::detail::cuda {
namespace {

template <class F, size_t... I>
WEFT_HOST_DEVICE auto apply_at(const F& formula, const Pack* inputs, int element,
                               std::index_sequence<I...> /*inputs*/) {
  return formula(inputs[I].value[element]...);
}

template <class F>
constexpr int count_outputs() {
  if constexpr (formulas::Family<F>) {
    return 1;
  } else {
    return decltype(apply_at(F{}, nullptr, 0, std::make_index_sequence<F::kInputs>{}))::kCount;
  }
}

template <class F>
struct MapOperands {
  using Inputs = std::make_index_sequence<F::kInputs>;
  static constexpr int kOutputs = count_outputs<F>();
  View view[F::kInputs + kOutputs];
};

__device__ PackBits fetch_broadcast(const View& view, Position at) {
  const int64_t row = view.rows == 1 ? 0 : at.row;
  if (view.cols != 1) return fetch(view, row, at.col);
  const uint32_t word = view.dtype == DType::bf16 ? *view.row<uint16_t>(row) * 0x10001U : *view.row<uint32_t>(row);
  return {{word, word, word, word, word, word, word, word}};
}

__device__ Pack decode_any(const PackBits& bits, DType dtype) {
  if (dtype != DType::i32) return decode(bits, dtype);
  return make_pack([&](int i) { return static_cast<float>(static_cast<int32_t>(bits.word[i])); });
}

__device__ void store_integers(const View& view, Position at, const Pack& pack) {
  PackBits bits = view.accumulate ? fetch(view, at.row, at.col) : PackBits{};
#pragma unroll
  for (int i = 0; i < kPack; ++i) bits.word[i] += static_cast<int32_t>(pack.value[i]);
  put(view, at.row, at.col, bits);
}

template <class F>
__global__ void __launch_bounds__(kBlockThreads, 1) map_kernel(F formula, MapOperands<F> operands) {
  constexpr bool kIsIdentity = std::is_same_v<F, formulas::Identity>;
  constexpr bool kWritesIntegers = kIsIdentity || std::is_same_v<F, formulas::Fill>;
  const View* outputs = operands.view + F::kInputs;
  const Position at = pack_position(outputs[0].cols);
  if (at.row >= outputs[0].rows) return;

  // Every load is under way before the first is used.
  PackBits bits[most(F::kInputs, 1)];
#pragma unroll
  for (int i = 0; i < F::kInputs; ++i) bits[i] = fetch_broadcast(operands.view[i], at);
  if constexpr (kIsIdentity) {
    if (operands.view[0].dtype == outputs[0].dtype && !outputs[0].accumulate) {
      return put(outputs[0], at.row, at.col, bits[0]);
    }
  }
  Pack inputs[most(F::kInputs, 1)];
#pragma unroll
  for (int i = 0; i < F::kInputs; ++i) inputs[i] = decode_any(bits[i], operands.view[i].dtype);

  formulas::Values<MapOperands<F>::kOutputs> results[kPack];
  formulas::with_member(formula, [&](const auto& member) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) results[i] = apply_at(member, inputs, i, typename MapOperands<F>::Inputs{});
  });
#pragma unroll
  for (int o = 0; o < MapOperands<F>::kOutputs; ++o) {
    const Pack pack = make_pack([&](int i) { return results[i].value[o]; });
    if (kWritesIntegers && outputs[o].dtype == DType::i32) {
      store_integers(outputs[o], at, pack);
    } else {
      store(outputs[o], at.row, at.col, pack);
    }
  }
}

/// Where every operand is one number or has no gaps, makes each one row, so that narrow matrices fill their packs.
void flatten(std::span<View> views, View shape) {
  const auto is_flat = [&](const View& view) {
    return view.size() <= 1 || (view.rows == shape.rows && view.cols == shape.cols && view.stride == view.cols);
  };
  if (!std::all_of(views.begin(), views.end(), is_flat)) return;
  for (View& view : views) view = {view.data, 1, view.size(), view.size(), view.dtype, view.accumulate};
}

template <class F>
void launch_map(const Queue& queue, const F& formula, std::span<const View> views) {
  MapOperands<F> operands;
  std::transform(views.begin(), views.end(), operands.view, as_seen_by<F>);
  const View& shape = operands.view[F::kInputs];
  flatten(operands.view, shape);
  launch(queue, map_kernel<F>, pack_grid(shape.rows, shape.cols), formula, operands);
}

}  // namespace

void map(Queue queue, const Formula& formula, std::span<const View> operands) {
  std::visit([&](const auto& chosen) { launch_map(queue, chosen, operands); }, formula);
}

}  // namespace weft::detail::cuda
