#include <array>
#include <cstring>
#include <utility>

#include "weft/kernels/cpu/cpu_kernels.h"
#include "weft/kernels/cpu/runs.h"
#include "weft/kernels/cpu/simd.h"
#include "weft/runtime/error.h"

namespace weft::detail::cpu {
namespace {

constexpr size_t kMostOperands = 12;

template <class T, class... Types>
constexpr bool kIsOneOf = (std::is_same_v<T, Types> || ...);

/// A formula's operands, ready to be indexed by the rows and columns of the first output.
struct MapOperands {
  MapOperands(std::span<const View> operands, size_t inputs) : inputs(inputs), count(operands.size()) {
    const View& shape = operands[inputs];
    const bool flat = std::ranges::all_of(operands, [&](const View& view) {
      return view.size() <= 1 || (view.size() == shape.size() && view.stride == view.cols);
    });
    for (size_t i = 0; i < count; ++i) {
      views[i] = flat ? flattened(operands[i]) : operands[i];
      if (views[i].rows == 1) views[i].stride = 0;
    }
  }

  const View& shape() const { return views[inputs]; }
  bool repeats_along_row(size_t input) const { return views[input].cols != shape().cols; }
  /// Whether all are there, have whole rows of one float type, and are to be read or overwritten.
  bool are_alike() const {
    return shape().dtype != DType::i32 && std::all_of(views.begin(), views.begin() + count, [&](const View& view) {
             return view && view.dtype == shape().dtype && view.cols == shape().cols && !view.accumulate;
           });
  }

  std::array<View, kMostOperands> views;
  size_t inputs;
  size_t count;
};

/// Applies a formula to `count` elements. `runs` are its inputs, then its outputs.
using RunFunction = void (*)(const void* formula, float* const* runs, int64_t count);

template <class F, size_t... In>
auto evaluate(const F& formula, float* const* runs, int64_t i, std::index_sequence<In...> /*inputs*/) {
  return formula(runs[In][i]...);
}

template <class F>
constexpr size_t kOutputsOf = decltype(evaluate(F{}, nullptr, 0, std::make_index_sequence<F::kInputs>{}))::kCount;

template <class F>
void apply_to_run(const void* erased, float* const* pointers, int64_t count) {
  vectorized([&] {
    // Local copies, which the compiler knows that the stores can't change.
    const F formula = *static_cast<const F*>(erased);
    std::array<float*, F::kInputs + kOutputsOf<F>> runs;
    std::copy_n(pointers, runs.size(), runs.begin());
    for_lanes(count, [&](int64_t i) {
      const auto result = evaluate(formula, runs.data(), i, std::make_index_sequence<F::kInputs>{});
#pragma GCC unroll 4
      for (size_t out = 0; out < kOutputsOf<F>; ++out) runs[F::kInputs + out][i] = result.value[out];
    });
  });
}

/// The formulas that pass over a transformer's activations, and so are worth a loop for each type.
template <class F>
constexpr bool kStreams = kIsOneOf<F, formulas::Add, formulas::Multiply, formulas::SwiGlu, formulas::SwiGluBackward,
                                   formulas::Gelu<formulas::NormalCdf>, formulas::GeluBackward<formulas::NormalCdf>,
                                   formulas::Gelu<formulas::TanhCdf>, formulas::GeluBackward<formulas::TanhCdf>>;

using StreamFunction = void (*)(const void* formula, const MapOperands& operands, Range part);

float widened(float value) { return value; }
float widened(uint16_t bits) { return to_float({bits}); }
void assign(float& element, float value) { element = value; }
void assign(uint16_t& bits, float value) { bits = to_bfloat16(value).bits; }

/// Loads, computes and stores in one loop, so that the arithmetic hides the wait for memory.
template <class F, class T>
void stream_runs_of(const F formula, const MapOperands& operands, Range part) {
  constexpr size_t kCount = F::kInputs + kOutputsOf<F>;
  constexpr int64_t kPerLine = kCacheLine / sizeof(T);
  std::array<int64_t, kCount> ahead;
  for (size_t i = 0; i < kCount; ++i) ahead[i] = operands.shape().rows > 1 ? operands.views[i].stride : 2 * kRun;
  vectorized([&] {
    Runs(operands.shape()).for_each(part, [&](int64_t row, Range cols) {
      std::array<T*, kCount> runs;
      for (size_t i = 0; i < kCount; ++i) runs[i] = operands.views[i].row<T>(row);
      const auto apply = [&](int64_t col) {
        const auto result = [&]<size_t... In>(std::index_sequence<In...> /*inputs*/) {
          return formula(widened(runs[In][col])...);
        }(std::make_index_sequence<F::kInputs>{});
#pragma GCC unroll 4
        for (size_t out = 0; out < kOutputsOf<F>; ++out) assign(runs[F::kInputs + out][col], result.value[out]);
      };
      int64_t col = cols.begin;
      for (; col + kPerLine <= cols.end; col += kPerLine) {
#pragma GCC unroll 8
        for (size_t i = 0; i < kCount; ++i) {
          const T* const next = runs[i] + col + ahead[i];
          i < F::kInputs ? __builtin_prefetch(next, 0, 2) : __builtin_prefetch(next, 1, 2);
        }
        for_lanes(kPerLine, [&](int64_t i) { apply(col + i); });
      }
      for_lanes(cols.end - col, [&](int64_t i) { apply(col + i); });
    });
  });
}

template <class F>
void stream_runs(const void* formula, const MapOperands& operands, Range part) {
  const auto loop = operands.shape().dtype == DType::f32 ? stream_runs_of<F, float> : stream_runs_of<F, uint16_t>;
  loop(*static_cast<const F*>(formula), operands, part);
}

void map_runs(const MapOperands& operands, Range part, const void* formula, RunFunction apply) {
  const Runs runs(operands.shape());
  std::array<RunBuffer, kMostOperands> buffers;
  std::array<float*, kMostOperands> pointers;
  std::array<const std::byte*, kMostOperands> repeated{};  // The element that a buffer is full of.
  for (size_t i = 0; i < kMostOperands; ++i) pointers[i] = buffers[i].values;

  runs.for_each(part, [&](int64_t row, Range cols) {
    for (size_t i = 0; i < operands.count; ++i) {
      const View& view = operands.views[i];
      float* const buffer = buffers[i].values;
      if (i >= operands.inputs) {
        if (view) pointers[i] = destination(view, row, cols, buffer);
      } else if (!operands.repeats_along_row(i)) {
        pointers[i] = const_cast<float*>(load(view, row, cols, buffer));
      } else if (std::exchange(repeated[i], address_of(view, row, 0)) != address_of(view, row, 0)) {
        std::fill_n(buffer, runs.length(), float{*load(view, row, {0, 1}, buffer)});
      }
    }
    for (size_t i = 0; i < operands.count && row + 1 < operands.shape().rows; ++i) {
      if (operands.views[i].rows > 1 && !operands.repeats_along_row(i)) prefetch(operands.views[i], row + 1, cols);
    }
    apply(formula, pointers.data(), cols.size());
    for (size_t i = operands.inputs; i < operands.count; ++i) {
      if (operands.views[i]) store(operands.views[i], row, cols, pointers[i]);
    }
  });
}

/// Identity between equal types, which floats can't carry for every bit pattern.
void copy_runs(const MapOperands& operands, Range part) {
  const View& from = operands.views[0];
  const View& to = operands.views[1];
  const int64_t size = size_of(to.dtype);
  Runs(to).for_each(part, [&](int64_t row, Range cols) {
    if (operands.repeats_along_row(0)) {
      for (int64_t col = cols.begin; col < cols.end; ++col) {
        std::memcpy(address_of(to, row, col), address_of(from, row, 0), size);
      }
    } else {
      std::memmove(address_of(to, row, cols.begin), address_of(from, row, cols.begin), cols.size() * size);
    }
  });
}

/// A formula without its type, so that all but its inner loop is compiled once.
struct ErasedFormula {
  const void* formula;
  RunFunction apply;
  StreamFunction stream;  ///< May be null.
  View (*see)(View operand);
  size_t inputs;
  size_t outputs;
  bool is_identity;
};

void map_erased(Workers& workers, const ErasedFormula& erased, std::span<const View> operands) {
  check(operands.size() > erased.inputs && operands.size() <= erased.inputs + erased.outputs,
        "map: {} operands for a formula with {} inputs and {} outputs.", operands.size(), erased.inputs,
        erased.outputs);
  if (operands[erased.inputs].size() == 0) return;

  MapOperands prepared(operands, erased.inputs);
  std::ranges::transform(prepared.views, prepared.views.begin(), erased.see);
  const bool copies = erased.is_identity && operands[0].dtype == operands[1].dtype && !operands[1].accumulate;
  const bool streams =
      erased.stream != nullptr && operands.size() == erased.inputs + erased.outputs && prepared.are_alike();
  const Runs runs(prepared.shape());
  workers.split(runs.count(), runs.length(), [&](Range part) {
    if (copies) return copy_runs(prepared, part);
    if (streams) return erased.stream(erased.formula, prepared, part);
    map_runs(prepared, part, erased.formula, erased.apply);
  });
}

}  // namespace

void CpuKernels::map(const Formula& formula, std::span<const View> operands) {
  const auto run = [&]<class F>(const F& alternative) {
    formulas::with_member(alternative, [&]<class M>(const M& member) {
      static_assert(M::kInputs + kOutputsOf<M> <= kMostOperands);
      StreamFunction stream = nullptr;
      if constexpr (kStreams<M>) stream = stream_runs<M>;
      map_erased(workers_,
                 {&member, apply_to_run<M>, stream, as_seen_by<F>, M::kInputs, kOutputsOf<M>,
                  std::is_same_v<F, formulas::Identity>},
                 operands);
    });
  };
  std::visit(run, formula);
}

}  // namespace weft::detail::cpu
