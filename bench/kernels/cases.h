#pragma once

#include <array>
#include <memory>

#include "mesh_benchmark.h"

// What the cases of kernels_bench share. Each file beside this one has the cases of one kind of kernel.

namespace weft::bench {

/// Zero stands for the device's default.
struct Sizes {
  int64_t tokens = 0;
  int64_t hidden = 0;
  int64_t vocabulary = 0;

  Sizes with_defaults(DeviceKind device) const {
    const auto choose = [&](int64_t given, int64_t cpu, int64_t cuda) {
      return given > 0 ? given : device == DeviceKind::cpu ? cpu : cuda;
    };
    return {choose(tokens, 2048, 16384), choose(hidden, 512, 2048), choose(vocabulary, 8192, 32000)};
  }
  int64_t intermediate() const { return hidden * 11 / 4; }
};

/// Owns one case's operands.
class Operands {
 public:
  Operands(const DeviceMesh& mesh, DType dtype) : device_(mesh.device()), kernels_(mesh.kernels()), dtype_(dtype) {}

  /// Random values, since a processor multiplies zeros with less power and so at a higher clock rate.
  View matrix(int64_t rows, int64_t cols, DType dtype, float mean = 0) {
    const auto floats = device_.allocate(rows * cols * sizeof(float));
    const View normal{floats.get(), rows, cols, cols};
    kernels_.random_normal({.out = normal}, {.stream = memory_.size(), .total_cols = cols, .mean = mean});
    memory_.push_back(device_.allocate(rows * cols * size_of(dtype)));
    const View result{memory_.back().get(), rows, cols, cols, dtype};
    kernels_.map(formulas::Identity{}, std::array{normal, result});
    return result;
  }
  View matrix(int64_t rows, int64_t cols) { return matrix(rows, cols, dtype_); }
  View positive(int64_t rows, int64_t cols) { return matrix(rows, cols, DType::f32, 10); }

  View ids(int64_t rows, int64_t vocabulary) {
    std::vector<int32_t> values(rows);
    for (int64_t row = 0; row < rows; ++row) values[row] = static_cast<int32_t>(row * 7919 % vocabulary);
    return column(values);
  }

  /// Absent if there are no values.
  View column(const std::vector<int32_t>& values) {
    if (values.empty()) return {};
    const View result = matrix(std::ssize(values), 1, DType::i32);
    device_.upload(result.data, values.data(), values.size() * sizeof(int32_t));
    return result;
  }

 private:
  Device& device_;
  Kernels& kernels_;
  DType dtype_;
  std::vector<std::shared_ptr<std::byte>> memory_;
};

/// One call of a kernel, and either its arithmetic or the least memory that it can move.
struct Work {
  std::function<void(Kernels&)> call;
  double flops = 0;
  double bytes = 0;
};

Work moving(std::initializer_list<View> views, std::function<void(Kernels&)> call);
Work mapping(Formula formula, const std::vector<View>& views);

/// Collects the cases of one type.
struct CaseList {
  /// `prepare` runs only if the case does, and outside its timing.
  void add(const std::string& name, const std::function<Work(Operands&)>& prepare) const;

  DeviceMesh mesh;
  Sizes sizes;
  DType dtype;
  std::vector<Case>& cases;
};

struct ProductSize {
  int64_t rows, cols, depth;
};

/// Exists only in a build with oneDNN.
void add_onednn_int8_cases(const CaseList& list, const std::string& name, ProductSize size, GemmOptions options);

void add_product_cases(const CaseList& list);
void add_attention_cases(const CaseList& list);
void add_row_cases(const CaseList& list);
void add_expert_cases(const CaseList& list);

}  // namespace weft::bench
