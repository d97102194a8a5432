// The kernels whose speed is that of memory.

#include "kernels/cases.h"

namespace weft::bench {
namespace {

void add_maps(const CaseList& list) {
  const int64_t rows = list.sizes.tokens;
  const int64_t cols = list.sizes.intermediate();
  const auto add_map = [&](const char* name, Formula formula, size_t operands) {
    list.add(name, [=](Operands& make) {
      std::vector<View> views(operands);
      for (View& view : views) view = make.matrix(rows, cols);
      return mapping(formula, views);
    });
  };
  list.add("memcpy", [=, &device = list.mesh.device()](Operands& make) {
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

void add_norms(const CaseList& list) {
  const int64_t rows = list.sizes.tokens;
  const int64_t cols = list.sizes.hidden;
  list.add("rms_norm", [=](Operands& make) {
    const View x = make.matrix(rows, cols), residual = make.matrix(rows, cols), total = make.matrix(rows, cols);
    const View out = make.matrix(rows, cols), weight = make.matrix(1, cols), scales = make.positive(rows, 1);
    return moving({x, residual, total, out}, [=](Kernels& kernels) {
      kernels.layer_norm(
          {.x = x, .residual = residual, .weight = weight, .total = total, .out = out, .inverse_rms = scales}, {1e-5F});
    });
  });
  list.add("rms_norm_backward", [=](Operands& make) {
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
void add_projection_passes(const CaseList& list) {
  constexpr int64_t kHeadDim = 64, kSeq = 1024;
  const int64_t rows = list.sizes.tokens, keys = ceil_div(list.sizes.hidden, 2 * kHeadDim) * kHeadDim;
  list.add("rope", [=](Operands& make) {
    View x = make.matrix(rows, 4 * keys);
    x.cols = 3 * keys;
    const View table = make.matrix(kSeq, kHeadDim, DType::f32);
    return moving({x, x}, [=](Kernels& kernels) { kernels.rope({.x = x, .table = table, .out = x}, {}); });
  });
  list.add("bias_gradient", [=](Operands& make) {
    const View grad = make.matrix(rows, 4 * keys), out = make.positive(1, 4 * keys);
    return moving({grad}, [=](Kernels& kernels) { kernels.sum({.in = grad, .out = out}, {}); });
  });
}

void add_vocabulary(const CaseList& list) {
  const Sizes sizes = list.sizes;
  const VocabularyShard shard{0, sizes.vocabulary};
  list.add("embedding", [=](Operands& make) {
    const View ids = make.ids(sizes.tokens, shard.size), table = make.matrix(shard.size, sizes.hidden);
    const View out = make.matrix(sizes.tokens, sizes.hidden);
    return moving({out, out},
                  [=](Kernels& kernels) { kernels.embedding({.ids = ids, .table = table, .out = out}, shard); });
  });
  for (const bool repeated : {false, true}) {
    list.add(repeated ? "embedding_backward_of_4_ids" : "embedding_backward", [=](Operands& make) {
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
    list.add(sharded ? "cross_entropy_of_a_shard" : "cross_entropy", [=](Operands& make) {
      const int64_t rows = ceil_div<int64_t>(sizes.tokens, 4);
      const View logits = make.matrix(rows, shard.size), targets = make.ids(rows, shard.size);
      const View losses = make.positive(rows, 1), scale = make.positive(1, 1);
      const View statistics = sharded ? make.positive(rows, 3) : View{};
      return moving({logits, logits, sharded ? logits : View{}}, [=](Kernels& kernels) {
        if (sharded) kernels.logit_statistics({.logits = logits, .targets = targets, .statistics = statistics}, shard);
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

void add_optimizer(const CaseList& list) {
  const int64_t size = 2 * list.sizes.vocabulary * list.sizes.hidden;
  list.add("adamw", [=](Operands& make) {
    const View weight = make.positive(1, size), grad = make.positive(1, size), mean = make.positive(1, size);
    const View variance = make.positive(1, size), scalar = make.positive(1, 1);
    return mapping(formulas::AdamWUpdate{0.1F, 0.05F, 1e-8F}, {weight, grad, mean, variance, scalar, scalar, scalar,
                                                               scalar, weight, mean, variance, make.matrix(1, size)});
  });
  list.add("sum_of_squares", [=](Operands& make) {
    const View in = make.matrix(1, size), out = make.positive(1, 1);
    return moving({in}, [=](Kernels& kernels) { kernels.sum({.in = in, .out = out}, {.squares = true}); });
  });
}

}  // namespace

void add_row_cases(const CaseList& list) {
  add_maps(list);
  add_norms(list);
  add_projection_passes(list);
  add_vocabulary(list);
  add_optimizer(list);
}

}  // namespace weft::bench
