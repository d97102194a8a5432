#include <omp.h>

#include <atomic>
#include <cstdlib>
#include <dnnl.hpp>
#include <map>
#include <string_view>

#include "weft/kernels/cpu/library_gemm.h"
#include "weft/kernels/cpu/tiling.h"
#include "weft/runtime/error.h"

namespace weft::detail::cpu {
namespace {

/// oneDNN starts as many OpenMP threads as the calling thread allows. Ours are the only ones wanted.
class OneOpenMpThread {
 public:
  OneOpenMpThread() { omp_set_num_threads(1); }
  OneOpenMpThread(const OneOpenMpThread&) = delete;
  OneOpenMpThread& operator=(const OneOpenMpThread&) = delete;
  ~OneOpenMpThread() { omp_set_num_threads(outer_); }

 private:
  int outer_ = omp_get_max_threads();
};

dnnl::memory::data_type onednn_type(DType dtype) {
  switch (dtype) {
    case DType::f32: return dnnl::memory::data_type::f32;
    case DType::bf16: return dnnl::memory::data_type::bf16;
    case DType::i32: return dnnl::memory::data_type::s32;
  }
  __builtin_unreachable();
}

dnnl::memory::desc describe(const View& view, bool transpose = false) {
  if (!view) return {};
  const auto type = onednn_type(view.dtype);
  using Dims = dnnl::memory::dims;
  const int64_t stride = view.rows == 1 ? view.cols : view.stride;
  if (transpose) return {Dims{view.cols, view.rows}, type, Dims{1, stride}};
  return {Dims{view.rows, view.cols}, type, Dims{stride, 1}};
}

/// The GEMM that gives one tile of another.
struct Product {
  View a, b, bias, out;
  GemmOptions options;

  Product tile(Range rows, Range cols) const {
    return {options.transpose_a ? columns_of(a, rows) : rows_of(a, rows),
            options.transpose_b ? rows_of(b, cols) : columns_of(b, cols), bias ? columns_of(bias, cols) : bias,
            block_of(out, rows, cols), options};
  }

  /// All that a primitive depends on.
  auto key() const {
    return std::tuple(a.rows, a.cols, a.stride, a.dtype, b.stride, bool{bias}, bias.dtype, out.cols, out.stride,
                      out.dtype, out.accumulate, options.transpose_a, options.transpose_b);
  }
};

class OneDnnGemm final : public LibraryGemm {
 public:
  explicit OneDnnGemm(bool always) : always_(always) {}

  bool run(Workers& workers, View a, View b, View bias, View out, GemmOptions options) override {
    constexpr int64_t kLeastProducts = 1 << 22;  // Of a GEMM that repays the library's overhead.
    const int64_t depth = options.transpose_a ? a.rows : a.cols;
    const bool wanted = always_ || (a.dtype == DType::bf16 && out.size() * depth >= kLeastProducts);
    if (depth == 0 || !wanted) return false;

    const Tiling tiling(out, depth, out.rows, out.cols, workers.threads());
    const auto tile = [&](int64_t task) {
      return Product{a, b, bias, out, options}.tile(tiling.rows(task), tiling.cols(task));
    };
    constexpr size_t kMostPlans = 4096;
    if (plans_.size() > kMostPlans) plans_.clear();
    int64_t scratch_bytes = 0;
    for (int64_t task = 0; task < tiling.tasks(); ++task) {
      if (tile(task).out.size() == 0) continue;
      const Plan& plan = plan_for(tile(task));
      if (!plan.matmul) return false;
      scratch_bytes = std::max<int64_t>(scratch_bytes, plan.scratch.get_size());
    }

    std::atomic<dnnl_status_t> failure = dnnl_success;
    workers.run(
        tiling.tasks(), [&](Scratch& scratch) { return scratch.take<std::byte>(scratch_bytes); },
        [&](int64_t task, std::byte* scratch) {
          try {
            if (tile(task).out.size() > 0) execute(tile(task), scratch);
          } catch (const dnnl::error& error) {
            failure = error.status;
          }
        });
    check(failure == dnnl_success, "oneDNN failed with status {} on a {} x {} x {} GEMM; set WEFT_CPU_GEMM=own.",
          static_cast<int>(failure.load()), out.rows, out.cols, depth);
    return true;
  }

 private:
  struct Plan {
    dnnl::matmul matmul;  ///< Empty if oneDNN has no optimised kernel.
    dnnl::memory::desc scratch;
  };

  const Plan& plan_for(const Product& product) {
    const auto [entry, added] = plans_.try_emplace(product.key());
    if (!added) return entry->second;

    dnnl::post_ops additions;
    if (product.out.accumulate) additions.append_sum();
    dnnl::primitive_attr attributes;
    attributes.set_post_ops(additions);
    attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
    const auto a = describe(product.a, product.options.transpose_a), bias = describe(product.bias);
    const auto b = describe(product.b, product.options.transpose_b), out = describe(product.out);
    const OneOpenMpThread one_thread;
#if DNNL_VERSION_MAJOR >= 3
    const dnnl::matmul::primitive_desc choice(engine_, a, b, bias, out, attributes, /*allow_empty=*/true);
#else
    const dnnl::matmul::primitive_desc choice({a, b, bias, out}, attributes, engine_, /*allow_empty=*/true);
#endif
    if (choice && !std::string_view(choice.impl_info_str()).starts_with("ref")) {
      entry->second = {dnnl::matmul(choice), choice.scratchpad_desc()};
    }
    return entry->second;
  }

  void execute(const Product& product, std::byte* scratch) const {
    const Plan& plan = plans_.at(product.key());
    const auto memory = [&](const View& view, bool transpose) {
      return view ? dnnl::memory(describe(view, transpose), engine_, view.data) : dnnl::memory();
    };
    const OneOpenMpThread one_thread;
    plan.matmul.execute(dnnl::stream(engine_), {{DNNL_ARG_SRC, memory(product.a, product.options.transpose_a)},
                                                {DNNL_ARG_WEIGHTS, memory(product.b, product.options.transpose_b)},
                                                {DNNL_ARG_BIAS, memory(product.bias, false)},
                                                {DNNL_ARG_DST, memory(product.out, false)},
                                                {DNNL_ARG_SCRATCHPAD, dnnl::memory(plan.scratch, engine_, scratch)}});
  }

  bool always_;
  dnnl::engine engine_{dnnl::engine::kind::cpu, 0};
  std::map<decltype(Product{}.key()), Plan> plans_;
};

}  // namespace

std::unique_ptr<LibraryGemm> make_library_gemm() {
  const char* const variable = std::getenv("WEFT_CPU_GEMM");
  const std::string_view choice = variable != nullptr ? variable : "";
  check(choice.empty() || choice == "onednn" || choice == "own",
        "WEFT_CPU_GEMM is \"{}\"; set it to onednn or own, or unset it.", choice);
  // An instruction set's value has the bits of all those that it includes.
  const bool has_amx = (dnnl_get_effective_cpu_isa() & dnnl_cpu_isa_avx512_core_amx) == dnnl_cpu_isa_avx512_core_amx;
  if (choice == "own" || (choice.empty() && !has_amx)) return nullptr;
  return std::make_unique<OneDnnGemm>(choice == "onednn");
}

}  // namespace weft::detail::cpu
