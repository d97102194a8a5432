#include <array>
#include <memory>

#include "mesh_benchmark.h"
#include "weft/dtensor/emit.h"
#include "weft/dtensor/ops.h"
#include "weft/kernels/attention_mask.h"
#include "weft/runtime/error.h"
#include "weft/runtime/executable.h"

// Each kernel at the sizes that it has in a Llama. Every rank runs it at once, and the rates are one rank's.

namespace weft::bench {
namespace {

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

double bytes_of(std::span<const View> views) {
  double bytes = 0;
  for (const View& view : views) bytes += static_cast<double>(view.size() * size_of(view.dtype));
  return bytes;
}

Work moving(std::initializer_list<View> views, std::function<void(Kernels&)> call) {
  return {.call = std::move(call), .bytes = bytes_of(views)};
}

Work mapping(Formula formula, const std::vector<View>& views) {
  return {.call = [=](Kernels& kernels) { kernels.map(formula, views); }, .bytes = bytes_of(views)};
}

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

class CaseList {
 public:
  CaseList(const DeviceMesh& mesh, Sizes sizes, DType dtype, std::vector<Case>& cases)
      : mesh_(mesh), sizes_(sizes), dtype_(dtype), cases_(cases) {}

  void add_gemms() const {
    const auto [tokens, hidden, vocabulary] = sizes_;
    add_linear(tokens, hidden, 2 * hidden);
    add_linear(tokens, hidden, 2 * sizes_.intermediate());
    add_linear(tokens, sizes_.intermediate(), hidden);
    add_linear(ceil_div<int64_t>(tokens, 4), hidden, vocabulary);
  }

  /// Each is one kernel with --linear custom on Hopper, and two otherwise.
  void add_fused() const {
    const int64_t tokens = sizes_.tokens, hidden = sizes_.hidden, wide = sizes_.intermediate();
    const auto flops = 2 * static_cast<double>(tokens * hidden * wide);
    add("fused_linear_swiglu", [=](Operands& make) {
      const View x = make.matrix(tokens, hidden), weights = make.matrix(2 * wide, hidden);
      const View gate_up = make.matrix(tokens, 2 * wide), out = make.matrix(tokens, wide);
      return Work{[=](Kernels& kernels) {
                    kernels.linear_swiglu({.x = x, .weights = weights, .gate_up = gate_up, .out = out});
                  },
                  2 * flops};
    });
    add("fused_linear_swiglu_backward", [=](Operands& make) {
      const View grad = make.matrix(tokens, hidden), weight = make.matrix(hidden, wide);
      const View gate = make.matrix(tokens, wide), up = make.matrix(tokens, wide);
      const View grad_gate = make.matrix(tokens, wide), grad_up = make.matrix(tokens, wide);
      return Work{[=](Kernels& kernels) {
                    kernels.linear_swiglu_backward({.grad_out = grad,
                                                    .weight = weight,
                                                    .gate = gate,
                                                    .up = up,
                                                    .grad_gate = grad_gate,
                                                    .grad_up = grad_up});
                  },
                  flops};
    });
    add("fused_linear_add", [=](Operands& make) {
      const View x = make.matrix(tokens, wide), weight = make.matrix(hidden, wide);
      const View residual = make.matrix(tokens, hidden), out = make.matrix(tokens, hidden);
      return Work{
          [=](Kernels& kernels) { kernels.linear_add({.x = x, .weight = weight, .residual = residual, .out = out}); },
          flops};
    });
  }

  void add_attention(int64_t seq, int64_t head_dim) const { add_form({.options = {seq, head_dim}}); }

  /// All have as many queries as "attention/seq2048/head64", so their times show what the masks save.
  void add_attention_forms() const {
    add_form({"documents_", {.seq = 2048, .head_dim = 64}, documents_of(2048, 256)});
    add_form({"padding_", {.seq = 2048, .head_dim = 64}, std::vector<int32_t>(2048)});
    add_form({.name = "encoder_", .options = {.seq = 256, .head_dim = 64, .causal = false}, .end_key = 203});
    add_form({"cross_", {.seq = 256, .head_dim = 64, .causal = false, .key_seq = 1024}});
    add_form({"window_", {.seq = 2048, .head_dim = 256, .window = 512, .scale = 0.05F}});
  }

  void add_form(AttentionForm form) const {
    form.options.group = 2;
    const AttentionOptions options = form.options;
    const int64_t seq = options.seq, head_dim = options.head_dim, sequences = ceil_div(sizes_.tokens, seq);
    const int64_t tokens = sequences * seq, kv_heads = ceil_div(sizes_.hidden, 2 * head_dim);
    for (const bool backward : {false, true}) {
      add(fmt::format("{}attention{}/seq{}/head{}", form.name, backward ? "_backward" : "", seq, head_dim),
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

  void add_maps() const {
    const int64_t rows = sizes_.tokens;
    const int64_t cols = sizes_.intermediate();
    const auto add_map = [&](const char* name, Formula formula, size_t operands) {
      add(name, [=](Operands& make) {
        std::vector<View> views(operands);
        for (View& view : views) view = make.matrix(rows, cols);
        return mapping(formula, views);
      });
    };
    add("memcpy", [=, &device = mesh_.device()](Operands& make) {
      const View from = make.matrix(rows, cols), to = make.matrix(rows, cols);
      return moving({from, to}, [=, &device](Kernels& /*kernels*/) {
        device.copy(to.data, from.data, from.size() * size_of(from.dtype));
      });
    });
    add_map("copy", formulas::Identity{}, 2);
    add_map("add", formulas::Add{}, 3);
    add_map("swiglu", formulas::SwiGlu{}, 3);
    add_map("swiglu_backward", formulas::SwiGluBackward{}, 5);
  }

  void add_optimizer() const {
    const int64_t size = 2 * sizes_.vocabulary * sizes_.hidden;
    add("adamw", [=](Operands& make) {
      const View weight = make.positive(1, size), grad = make.positive(1, size), mean = make.positive(1, size);
      const View variance = make.positive(1, size), scalar = make.positive(1, 1);
      return mapping(formulas::AdamWUpdate{0.1F, 0.05F, 1e-8F}, {weight, grad, mean, variance, scalar, scalar, scalar,
                                                                 scalar, weight, mean, variance, make.matrix(1, size)});
    });
    add("sum_of_squares", [=](Operands& make) {
      const View in = make.matrix(1, size), out = make.positive(1, 1);
      return moving({in}, [=](Kernels& kernels) { kernels.sum({.in = in, .out = out}, {.squares = true}); });
    });
  }

  void add_norms() const {
    const int64_t rows = sizes_.tokens;
    const int64_t cols = sizes_.hidden;
    add("rms_norm", [=](Operands& make) {
      const View x = make.matrix(rows, cols), residual = make.matrix(rows, cols), total = make.matrix(rows, cols);
      const View out = make.matrix(rows, cols), weight = make.matrix(1, cols), scales = make.positive(rows, 1);
      return moving({x, residual, total, out}, [=](Kernels& kernels) {
        kernels.layer_norm(
            {.x = x, .residual = residual, .weight = weight, .total = total, .out = out, .inverse_rms = scales},
            {1e-5F});
      });
    });
    add("rms_norm_backward", [=](Operands& make) {
      const View x = make.matrix(rows, cols), grad = make.matrix(rows, cols), grad_x = make.matrix(rows, cols);
      const View weight = make.matrix(1, cols), grad_weight = make.positive(1, cols), scales = make.positive(rows, 1);
      return moving({x, grad, grad_x}, [=](Kernels& kernels) {
        kernels.layer_norm_backward({.grad_out = grad,
                                     .x = x,
                                     .weight = weight,
                                     .inverse_rms = scales,
                                     .grad_x = grad_x,
                                     .grad_weight = grad_weight},
                                    {});
      });
    });
  }

  /// On the columns of q and k, and of q, k and v, in their joint projection.
  void add_projection_passes() const {
    constexpr int64_t kHeadDim = 64, kSeq = 1024;
    const int64_t rows = sizes_.tokens, keys = ceil_div(sizes_.hidden, 2 * kHeadDim) * kHeadDim;
    add("rope", [=](Operands& make) {
      View x = make.matrix(rows, 4 * keys);
      x.cols = 3 * keys;
      const View table = make.matrix(kSeq, kHeadDim, DType::f32);
      return moving({x, x}, [=](Kernels& kernels) { kernels.rope({.x = x, .table = table, .out = x}, {}); });
    });
    add("bias_gradient", [=](Operands& make) {
      const View grad = make.matrix(rows, 4 * keys), out = make.positive(1, 4 * keys);
      return moving({grad}, [=](Kernels& kernels) { kernels.sum({.in = grad, .out = out}, {}); });
    });
  }

  void add_vocabulary() const {
    const Sizes sizes = sizes_;
    const VocabularyShard shard{0, sizes.vocabulary};
    add("embedding", [=](Operands& make) {
      const View ids = make.ids(sizes.tokens, shard.size), table = make.matrix(shard.size, sizes.hidden);
      const View out = make.matrix(sizes.tokens, sizes.hidden);
      return moving({out, out},
                    [=](Kernels& kernels) { kernels.embedding({.ids = ids, .table = table, .out = out}, shard); });
    });
    for (const bool repeated : {false, true}) {
      add(repeated ? "embedding_backward_of_4_ids" : "embedding_backward", [=](Operands& make) {
        const View ids = make.ids(sizes.tokens, repeated ? 4 : shard.size),
                   grad = make.matrix(sizes.tokens, sizes.hidden);
        const View table = make.positive(repeated ? 4 : shard.size, sizes.hidden);
        return moving({grad, table}, [=](Kernels& kernels) {
          kernels.embedding_backward({.grad_out = grad, .ids = ids, .grad_table = table}, shard);
        });
      });
    }
    // A sharded vocabulary takes two kernels, and so reads the logits twice.
    for (const bool sharded : {false, true}) {
      add(sharded ? "cross_entropy_of_a_shard" : "cross_entropy", [=](Operands& make) {
        const int64_t rows = ceil_div<int64_t>(sizes.tokens, 4);
        const View logits = make.matrix(rows, shard.size), targets = make.ids(rows, shard.size);
        const View losses = make.positive(rows, 1), scale = make.positive(1, 1);
        const View statistics = sharded ? make.positive(rows, 3) : View{};
        return moving({logits, logits, sharded ? logits : View{}}, [=](Kernels& kernels) {
          if (sharded)
            kernels.logit_statistics({.logits = logits, .targets = targets, .statistics = statistics}, shard);
          kernels.cross_entropy({.logits = logits,
                                 .targets = targets,
                                 .statistics = statistics,
                                 .grad_loss = scale,
                                 .losses = losses,
                                 .grad_logits = logits},
                                shard);
        });
      });
    }
  }

  /// The fused head, forward and backward, as a replayed program. Its FLOPs are those of the labelled tokens.
  void add_head(int percent_labelled) const {
    add(fmt::format("head/labelled{}", percent_labelled), [=, mesh = mesh_, sizes = sizes_](Operands& make) {
      const auto tensor = [&](const View& values) {
        const Tensor local = Tensor::zeros(mesh.device(), {values.rows, values.cols}, values.dtype);
        mesh.kernels().map(formulas::Identity{}, std::array{values, local.view()});
        return DTensor(local, mesh, local.shape(), Layout::replicated(2));
      };
      const DTensor x = tensor(make.matrix(sizes.tokens, sizes.hidden)) / 64;
      const DTensor weight = tensor(make.matrix(sizes.vocabulary, sizes.hidden));
      std::vector<int32_t> ids(sizes.tokens, kIgnoredTarget);
      int64_t labelled = 0;
      for (int64_t row = 0; row < sizes.tokens; ++row) {
        if (row * 37 % 100 < percent_labelled) ids[row] = static_cast<int32_t>(labelled++ % sizes.vocabulary);
      }
      const DTensor targets(Tensor::from_values(mesh.device(), {sizes.tokens}, ids), mesh, {sizes.tokens},
                            Layout::replicated(1));
      const auto step = [&] {
        const std::array leaves{x.detach(true), weight.detach(true)};
        linear_cross_entropy(leaves[0], leaves[1], targets).sum.backward();
        // A gradient that nothing reads would be dropped as dead code.
        for (const DTensor& leaf : leaves) {
          const Tensor row = leaf.grad().to_local().slice({0, 1});
          emit_copy(mesh, row, write_to(Tensor::zeros(mesh.device(), row.shape(), row.dtype())));
        }
      };
      const auto program = std::make_shared<detail::Executable>(mesh.device(), mesh.device().recorder().record(step));
      program->run();
      return Work{[program](Kernels& /*kernels*/) { program->run(); },
                  6 * static_cast<double>(labelled * sizes.hidden * sizes.vocabulary)};
    });
  }

 private:
  void add(const std::string& name, const std::function<Work(Operands&)>& prepare) const {
    const auto run = [prepare, mesh = mesh_, dtype = dtype_](int64_t iterations) {
      Operands operands(mesh, dtype);
      const Work work = prepare(operands);
      work.call(mesh.kernels());
      const auto repeat = [&] {
        for (int64_t i = 0; i < iterations; ++i) work.call(mesh.kernels());
      };
      const double seconds = time_together(mesh, repeat) / static_cast<double>(iterations);
      return Measurement{seconds, {{"GFLOP/s", work.flops / seconds / 1e9}, {"GB/s", work.bytes / seconds / 1e9}}};
    };
    cases_.push_back({fmt::format("{}/{}", name, name_of(dtype_)), run});
  }

  /// The three products of y = x wᵀ.
  void add_linear(int64_t tokens, int64_t in, int64_t out) const {
    for (const std::string_view pass : {"forward", "input_gradient", "weight_gradient"}) {
      add(fmt::format("gemm_{}/{}x{}x{}", pass, tokens, in, out), [=](Operands& make) {
        const View x = make.matrix(tokens, in), w = make.matrix(out, in), y = make.matrix(tokens, out);
        const View result = pass == "forward"          ? make.matrix(tokens, out)
                            : pass == "input_gradient" ? make.matrix(tokens, in)
                                                       : make.positive(out, in);
        const GemmOptions options{.transpose_a = pass == "weight_gradient", .transpose_b = pass == "forward"};
        const View a = options.transpose_b ? x : y, b = options.transpose_a ? x : w;
        return Work{.call = [=](Kernels& kernels) { kernels.gemm({.a = a, .b = b, .out = result}, options); },
                    .flops = 2 * static_cast<double>(tokens * in * out)};
      });
    }
  }

  DeviceMesh mesh_;
  Sizes sizes_;
  DType dtype_;
  std::vector<Case>& cases_;
};

std::vector<Case> list_cases(const DeviceMesh& mesh, Sizes sizes) {
  std::vector<Case> cases;
  for (const DType dtype : {DType::bf16, DType::f32}) {
    const CaseList list(mesh, sizes, dtype, cases);
    list.add_gemms();
    list.add_fused();
    list.add_attention(std::min<int64_t>(sizes.tokens, 256), 64);
    for (const int64_t head_dim : {32, 128}) list.add_attention(std::min<int64_t>(sizes.tokens, 1024), head_dim);
    if (sizes.tokens >= 2048) {
      list.add_attention(2048, 64);
      list.add_attention_forms();
    }
    list.add_maps();
    list.add_norms();
    list.add_projection_passes();
    list.add_vocabulary();
    for (const int percent : {100, 30}) list.add_head(percent);
    list.add_optimizer();
  }
  return cases;
}

}  // namespace
}  // namespace weft::bench

int main(int argc, char** argv) {
  weft::bench::Sizes sizes;
  const auto cases = [&](const weft::DeviceMesh& mesh) {
    return weft::bench::list_cases(mesh, sizes.with_defaults(mesh.device().kind()));
  };
  return weft::bench::run_suite(
      argc, argv,
      {.description = "Times each kernel in both types.",
       .mesh = "dp=1",
       .options = {{"--tokens", &sizes.tokens, "Rows of the activations; by default 2048, or 16384 on CUDA"},
                   {"--hidden", &sizes.hidden, "The model's width; by default 512, or 2048 on CUDA"},
                   {"--vocabulary", &sizes.vocabulary, "By default 8192, or 32000 on CUDA"}},
       .cases = cases});
}
