#include <atomic>

#include "tests/analysis/workloads.h"
#include "tests/support/devices.h"
#include "tests/support/errors.h"
#include "weft/train/matrix_owners.h"
#include "weft/train/newton_schulz.h"
#include "weft/weft.h"

namespace weft::testing {
namespace {

WEFT_DEVICE_SUITE(MuonRule);

/// A row-major matrix in fp64.
struct HostMatrix {
  HostMatrix(int64_t rows, int64_t cols, const Floats& given = {})
      : rows(rows), cols(cols), values(given.begin(), given.end()) {
    values.resize(rows * cols);
  }
  Floats rounded() const { return {values.begin(), values.end()}; }

  HostMatrix transposed() const {
    HostMatrix result(cols, rows);
    for (int64_t i = 0; i < rows * cols; ++i) result.values[i % cols * rows + i / cols] = values[i];
    return result;
  }
  HostMatrix times(const HostMatrix& other) const {
    HostMatrix result(rows, other.cols);
    for (int64_t i = 0; i < rows * other.cols; ++i) {
      for (int64_t k = 0; k < cols; ++k)
        result.values[i] += values[i / other.cols * cols + k] * other.values[k * other.cols + i % other.cols];
    }
    return result;
  }
  /// own * this + scale * other
  HostMatrix mixed(double own, double scale, HostMatrix other) const {
    for (size_t i = 0; i < values.size(); ++i) other.values[i] = own * values[i] + scale * other.values[i];
    return other;
  }

  int64_t rows, cols;
  std::vector<double> values;
};

/// As in torch/optim/_muon.py.
HostMatrix orthogonalized(HostMatrix x, int steps = 5) {
  if (x.rows > x.cols) return orthogonalized(x.transposed(), steps).transposed();
  const double norm = std::sqrt(std::inner_product(x.values.begin(), x.values.end(), x.values.begin(), 0.0));
  x = x.mixed(1 / std::max(norm, 1e-7), 0, x);
  for (int step = 0; step < steps; ++step) {
    const HostMatrix gram = x.times(x.transposed());
    x = x.mixed(3.4445, 1, gram.mixed(-4.775, 2.0315, gram.times(gram)).times(x));
  }
  return x;
}

TEST_P(MuonRule, TheIterationMatchesFp64InStripsOfAnyWidth) {
  on_mesh({{"dp", 1}}, [](const DeviceMesh& mesh) {
    for (const auto& [rows, cols, strip] : {std::array<int64_t, 3>{7, 13, 3}, {13, 7, 4}, {1, 5, 0}}) {
      const Floats values = Draws(rows).integers(rows * cols);
      for (const auto& [dtype, tolerance] : {std::pair{DType::f32, 1e-5}, {DType::bf16, 0.08}}) {
        const Tensor x = Tensor::from_values(mesh.device(), {rows, cols}, values, dtype);
        EXPECT_TRUE(close_to(detail::orthogonalize(mesh, x, {.strip = strip}).values(),
                             orthogonalized({rows, cols, values}).rounded(), tolerance))
            << rows << " x " << cols << " in " << name_of(dtype);
      }
    }
  });
}

/// Matrices that are split in every way, some into empty shards. The loss is linear, so its gradient is known.
struct LooseMatrices : Module {
  static constexpr Init kInit{.deviation = 0.1F};
  Parameter by_row{{9, 4}, kInit}, by_column{{4, 9}, kInit}, thin{{1, 5}, kInit}, tied = thin;
  Parameter top{{2, 6}, kInit}, bottom{{5, 6}, kInit}, frozen{{3, 3}, kInit}, unused{{3, 3}, kInit}, bias{{3}, kInit};

  explicit LooseMatrices(const DeviceMesh& mesh, DType dtype = DType::f32) {
    register_parameters({{"by_row", by_row},
                         {"by_column", by_column},
                         {"thin", thin},
                         {"tied", tied},
                         {"top", top},
                         {"bottom", bottom},
                         {"frozen", frozen},
                         {"unused", unused},
                         {"bias", bias}});
    frozen.freeze();
    if (mesh.has_axis("tp")) {
      for (const Parameter& split : {by_row, bottom}) split.shard(mesh["tp"], Shard{0});
      by_column.shard(mesh["tp"], Shard{1});
    }
    if (mesh.has_axis("dp")) fully_shard(*this, mesh["dp"]);
    materialize(*this, mesh, {.dtype = dtype});
  }

  static Floats gradient(const Parameter& parameter, int step) {
    return Draws(100 * step + parameter.shape()[0]).integers(product(parameter.shape()));
  }
  void backward(const DeviceMesh& mesh, int step, float scale = 1) const {
    DTensor loss = sum(bias.value());
    for (const Parameter& used : {by_row, by_column, tied, top, bottom, frozen}) {
      const DTensor value = used.value();
      const std::vector<Placement> everywhere(mesh.ndim(), Replicate{});
      loss = loss + sum(value * spread(mesh, used.shape(), gradient(used, step), everywhere, value.dtype()));
    }
    (loss * scale).backward();
  }
};

/// One matrix under Muon in fp64. Its parts are stacked by rows.
struct ReferenceMuon {
  explicit ReferenceMuon(std::vector<Parameter> given)
      : parts(std::move(given)), weight(weights_now()), momentum(weight.rows, weight.cols) {}

  HostMatrix stacked(const std::function<Floats(const Parameter&)>& values_of) const {
    Floats values;
    for (const Parameter& part : parts) std::ranges::copy(values_of(part), std::back_inserter(values));
    const int64_t cols = parts[0].shape()[1];
    return {std::ssize(values) / cols, cols, values};
  }
  HostMatrix weights_now() const {
    return stacked([](const Parameter& part) { return whole(part.master()); });
  }

  void step(const Muon& rule, double lr, int step) {
    const HostMatrix grad = stacked([&](const Parameter& part) { return LooseMatrices::gradient(part, step); });
    momentum = momentum.mixed(rule.momentum, 1 - rule.momentum, grad);
    const HostMatrix direction = rule.nesterov ? momentum.mixed(rule.momentum, 1 - rule.momentum, grad) : momentum;
    const auto rows = static_cast<double>(weight.rows), cols = static_cast<double>(weight.cols);
    const double scale = rule.scale == Muon::Scale::original ? std::sqrt(std::max(1.0, rows / cols))
                                                             : 0.2 * std::sqrt(std::max(rows, cols));
    weight = weight.mixed(1 - lr * rule.weight_decay, -lr * scale, orthogonalized(direction, rule.steps));
  }

  std::vector<Parameter> parts;
  HostMatrix weight, momentum;
};

OptimizerOptions matrices_to(const Muon& rule) {
  const auto is_matrix = [](const std::string& /*name*/, const Shape& shape) { return shape.size() == 2; };
  return {.clip = INFINITY, .groups = {{.pattern = "**", .rule = rule, .filter = is_matrix}}};
}

/// Two steps at different rates, with two between them that must be skipped.
void expect_muon_as_in_fp64(const DeviceMesh& mesh, Muon rule, DType dtype = DType::f32) {
  const LooseMatrices model(mesh, dtype);
  rule.joined = {{"top", "bottom"}};
  Optimizer optimizer(model, Sgd{.lr = rule.lr / 2}, matrices_to(rule));
  std::vector<ReferenceMuon> expected;
  for (const auto& parts : {std::vector{model.by_row}, {model.by_column}, {model.thin}, {model.top, model.bottom}})
    expected.emplace_back(parts);
  const Floats frozen = whole(model.frozen.master()), unused = whole(model.unused.master());

  const auto take_step = [&](int step, double lr) {
    model.backward(mesh, step);
    optimizer.step();
    for (ReferenceMuon& matrix : expected) matrix.step(rule, lr, step);
  };
  take_step(0, rule.lr);
  model.backward(mesh, 1, NAN);
  optimizer.step();
  model.backward(mesh, 2);
  optimizer.step(scalar(mesh, 0));
  optimizer.set_learning_rate(rule.lr);
  take_step(3, 2 * rule.lr);

  for (const ReferenceMuon& matrix : expected) {
    EXPECT_TRUE(close_to(matrix.weights_now().rounded(), matrix.weight.rounded(), dtype == DType::f32 ? 1e-5 : 0.05));
    EXPECT_TRUE(close_to(whole(matrix.parts[0].value()), whole(matrix.parts[0].master()), 0x1p-8));
  }
  EXPECT_TRUE(
      close_to(whole(optimizer.state_dict().at("momentum_buffer/by_row")), expected[0].momentum.rounded(), 1e-6));
  EXPECT_EQ(whole(model.frozen.master()), frozen);
  EXPECT_EQ(whole(model.unused.master()), unused);
}

TEST_P(MuonRule, MatchesFp64WithFsdpAndReplicas) {
  on_mesh({{"replicate", 2}, {"dp", 2}}, [](const DeviceMesh& mesh) { expect_muon_as_in_fp64(mesh, {.lr = 0.1}); });
}

TEST(MuonOnCpu, MatchesFp64OnAnyMeshAndWithAnySettings) {
  const Muon other{
      .lr = 0.1, .momentum = 0.5, .nesterov = false, .steps = 3, .weight_decay = 2, .scale = Muon::Scale::original};
  for (const char* shape : {"dp=1", "dp=5", "replicate=3", "tp=3", "replicate=2,dp=2,tp=2"}) {
    SCOPED_TRACE(shape);
    launch(parse_mesh_shape(shape), {.device = DeviceKind::cpu}, [&](const DeviceMesh& mesh) {
      expect_muon_as_in_fp64(mesh, {.lr = 0.1});
      expect_muon_as_in_fp64(mesh, other);
      expect_muon_as_in_fp64(mesh, {.lr = 0.1}, DType::bf16);
    });
  }
}

TEST(MuonOnCpu, MistakesAreNamed) {
  launch({{"dp", 1}}, {.device = DeviceKind::cpu}, [](const DeviceMesh& mesh) {
    const LooseMatrices model(mesh);
    const auto step = [&](const UpdateRule& rule, const OptimizerOptions& options) {
      return [&, rule, options] { Optimizer(model, rule, options).step(); };
    };
    EXPECT_TRUE(fails_with({"only matrices", "\"bias\"", "[3]"}, step(Muon{}, {})));
    EXPECT_TRUE(fails_with({"momentum", "1"}, step(Sgd{}, matrices_to({.momentum = 1}))));
    EXPECT_TRUE(fails_with({"\"frozen\"", "joined"}, step(Sgd{}, matrices_to({.joined = {{"unused", "frozen"}}}))));
    EXPECT_TRUE(fails_with({"[2, 6]", "[1, 5]", "columns"}, step(Sgd{}, matrices_to({.joined = {{"top", "thin"}}}))));
    OptimizerOptions twice = matrices_to({});
    twice.groups.push_back({.pattern = "**", .rule = AdamW{}});
    EXPECT_TRUE(fails_with({"two groups", "\"**\""}, step(Sgd{}, twice)));
  });
}

TEST(MatrixOwners, RoundsAreBalancedByCostAndBoundedInSize) {
  std::vector<detail::ShardedMatrix> matrices;
  for (const double cost : {1, 6, 2, 3, 1, 5, 1, 1}) matrices.push_back({{{.shape = {2, 5}}}, cost});
  using Rounds = std::vector<detail::OwnersRound>;
  EXPECT_EQ(detail::assign_owners(matrices, 2, 100), (Rounds{{{1, 2, 0, 6}, {5, 3, 4, 7}}}));
  EXPECT_EQ(detail::assign_owners(matrices, 2, 20), (Rounds{{{1, 2}, {5, 3}}, {{0, 6}, {4, 7}}}));
  EXPECT_EQ(detail::assign_owners(matrices, 99, 0), (Rounds{{{1}, {5}, {3}, {2}, {0}, {4}, {6}, {7}}}));
}

TEST(MatrixOwners, EachMatrixIsTransformedOnceAndReachesEveryReplicaOverManyRounds) {
  constexpr int kMatrices = 60;
  std::atomic<int> transformed = 0;
  launch({{"dp", 2}, {"replicate", 6}}, {.device = DeviceKind::cpu}, [&](const DeviceMesh& mesh) {
    std::vector<DTensor> tensors;
    std::vector<detail::ShardedMatrix> matrices;
    for (size_t id = 0; id < kMatrices; ++id) {
      const DTensor& tensor = tensors.emplace_back(spread(mesh["dp"], {3, 2}, Draws(id).integers(6), {Shard{0}}));
      matrices.push_back({{{id, tensor.shape(), tensor.layout()}}, 1});
    }
    int own = 0;
    const detail::MatrixWork reverse{
        .give = [&](size_t id, const Tensor& shard) { emit_copy(mesh, tensors[id].to_local(), write_to(shard)); },
        .transform =
            [&](const Tensor& matrix) {
              ++own;
              const Floats values = matrix.values();
              return Tensor::from_values(mesh.device(), matrix.shape(), Floats(values.rbegin(), values.rend()));
            },
        .take = [&](size_t id, const Tensor& shard) { emit_copy(mesh, shard, write_to(tensors[id].to_local())); }};
    detail::MatrixOwners(mesh, axis_bit(0), axis_bit(1)).emit(matrices, DType::f32, reverse, /*least_room=*/0);
    transformed += own;
    EXPECT_EQ(own, kMatrices / mesh.size());
    for (size_t id = 0; id < kMatrices; ++id) {
      const Floats before = Draws(id).integers(6);
      EXPECT_EQ(whole(tensors[id]), Floats(before.rbegin(), before.rend())) << id;
    }
  });
  EXPECT_EQ(transformed, kMatrices);
}

TEST(MuonOnCpu, APlanHasEachRanksWorkAndCountsEachMatrixOnce) {
  LlamaRun run{.batch = 12};
  run.config.layers = 2;
  const Workload plain = blank_workload_of(run);
  run.options.optimizer.groups = {{.pattern = "**.*_proj.weight", .rule = Muon{}}};
  const Workload muon = blank_workload_of(run);
  const double alone = plan_step({{"dp", 1}}, muon).flops() - plan_step({{"dp", 1}}, plain).flops();
  EXPECT_GT(alone, 0);
  for (const char* text : {"replicate=3,dp=2", "pp=2,dp=2,tp=2"}) {
    const MeshShape mesh = parse_mesh_shape(text);
    const Plan plan = plan_step(mesh, muon), full = plan_step(mesh, muon, {.every_rank = true});
    EXPECT_EQ(plan.problem, "");
    EXPECT_EQ(plan.flops() - plan_step(mesh, plain).flops(), alone) << text;
    for (int rank = 0; rank < rank_count(mesh); ++rank) {
      EXPECT_EQ(plan[rank].flops(), full[rank].flops()) << text << ", rank " << rank;
      EXPECT_EQ(plan[rank].memory.total(), full[rank].memory.total()) << text << ", rank " << rank;
    }
  }
}

}  // namespace
}  // namespace weft::testing
