#pragma once

#include "weft/kernels/kernels.h"

// The arithmetic of the kernels for a mixture of experts, written once for every back end.

namespace weft::formulas {

/// Stand in `places` for a pair that has no row here, and for one whose expert doesn't exist.
inline constexpr int32_t kNoPlace = -1;
inline constexpr int32_t kUnknownExpert = -2;

/// Element `index` of a matrix, in row-major order.
template <class T>
WEFT_HOST_DEVICE T& element_at(const View& view, int32_t index) {
  const auto cols = static_cast<int32_t>(view.cols);
  return view.row<T>(index / cols)[index % cols];
}

/// The row of a piece of `rows` that a place stands for, or -1 if that is outside the piece.
WEFT_HOST_DEVICE inline int64_t row_in_piece(int32_t place, int64_t first_row, int64_t rows) {
  return place >= first_row && place - first_row < rows ? place - first_row : -1;
}

/// The experts' groups of rows, as far as they are in one piece. It reads `offsets`, so it must run on the device.
struct Groups {
  WEFT_HOST_DEVICE Groups(const View& offsets, int64_t first_row, int64_t rows)
      : offsets(offsets.row<int32_t>(0)), count(static_cast<int>(offsets.cols - 1)), first_row(first_row), rows(rows) {}

  /// The piece's row at which a group starts, and at which the one before it ends.
  WEFT_HOST_DEVICE int64_t start(int group) const { return rows_that_matter(rows, offsets + group, first_row); }
  WEFT_HOST_DEVICE int64_t live_rows() const { return start(count); }

  // Tasks are shared out among the groups with no table. Each group has one, and one more for each multiple of `grain`
  // that its rows reach, which is enough to give it a task for every `grain` rows or part of that.

  WEFT_HOST_DEVICE int64_t most_tasks(int64_t grain) const { return rows / grain + count; }
  WEFT_HOST_DEVICE int64_t first_task(int group, int64_t grain) const { return start(group) / grain + group; }
  /// The last group also gets all the tasks that are left over.
  WEFT_HOST_DEVICE int group_of_task(int64_t task, int64_t grain) const {
    return last_group([&](int group) { return first_task(group, grain) <= task; });
  }
  WEFT_HOST_DEVICE int group_of_row(int64_t row) const {
    return last_group([&](int group) { return start(group) <= row; });
  }

  /// The last for which `holds` is true, as it must be for all before it.
  template <class Predicate>
  WEFT_HOST_DEVICE int last_group(Predicate holds) const {
    int low = 0;
    for (int high = count; high - low > 1;) {
      const int middle = (low + high) / 2;
      if (holds(middle)) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }

  const int32_t* offsets;
  int count;
  int64_t first_row;
  int64_t rows;
};

/// The ordinary GEMM of one group, which has the rows from `begin` to `end` of the piece.
WEFT_HOST_DEVICE inline GemmOperands<> gemm_of_group(const GroupedGemmOperands<>& args, GemmOptions options, int group,
                                                     int64_t begin, int64_t end) {
  const auto rows_from = [](View view, int64_t first, int64_t rows) {
    view.data = view.row<char>(first * size_of(view.dtype));
    view.rows = rows;
    return view;
  };
  const auto in_piece = [&](const View& view) { return rows_from(view, begin, end - begin); };
  const int64_t height = options.transpose_a || !options.transpose_b ? args.a.cols : args.out.cols;
  const auto in_stack = [&](const View& view) { return rows_from(view, group * height, height); };
  if (options.transpose_a) return {.a = in_piece(args.a), .b = in_piece(args.b), .out = in_stack(args.out)};
  return {.a = in_piece(args.a), .b = in_stack(args.b), .out = in_piece(args.out)};
}

/// One element of Kernels::expert_swiglu.
WEFT_HOST_DEVICE inline float weighted_swiglu(float gate, float up, float weight) {
  return SwiGlu{}(gate, up).value[0] * weight;
}

/// One element of each result of Kernels::expert_swiglu_backward. `grad_weight` is a term of the row's sum.
struct WeightedSwiGluGradients {
  WEFT_HOST_DEVICE WeightedSwiGluGradients(float grad, float gate, float up, float weight) {
    const Values<2> grads = SwiGluBackward{}(grad * weight, gate, up);
    grad_gate = grads.value[0];
    grad_up = grads.value[1];
    grad_weight = grad * SwiGlu{}(gate, up).value[0];
    out = weighted_swiglu(gate, up, weight);
  }

  float grad_gate, grad_up, grad_weight, out;
};

}  // namespace weft::formulas
