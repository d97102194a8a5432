#include <filesystem>

#include "tests/cli/runs.h"

// Runs of models with experts. Their agreement with transformers is in parity_test.cpp.

namespace weft::testing {
namespace {

using ::testing::ContainsRegex;
using ::testing::HasSubstr;

class SparseRuns : public Runs {
 protected:
  Outcome train_sparse(const std::string& options) const {
    return weft(fmt::format(
        "train --model {0}/qwen3_moe --data {0}/tokens.bin --seq 16 --batch 4 --lr 0.01 --schedule constant "
        "--warmup 0 --device cpu --threads 1 {1}",
        std::filesystem::absolute("tests/fixtures").string(), options));
  }
};

TEST_F(SparseRuns, ResumeOnMeshesWithAndWithoutEpAndCpAndKeepTheirRouterAux) {
  ASSERT_TRUE(ok(train_sparse("--router-aux 3 --steps 5 --out whole")));
  const Outcome first = train_sparse("--router-aux 3 --steps 1 --out run --mesh ep=3");
  ASSERT_TRUE(ok(first));
  EXPECT_THAT(first.out, ContainsRegex("active for each token.*weight of 3.*balance [0-9.]+  imbalance [0-9.]+"));
  int steps = 1;
  for (const char* mesh : {"dp=2,cp=2", "ep=2,tp=2", "dp=1", "dp=2,ep=2"})
    ASSERT_TRUE(ok(weft(fmt::format("train --out run --steps {} --mesh {}", ++steps, mesh))));
  for (const char* key : {"loss", "grad_norm", "balance_loss"})
    EXPECT_THAT(logged("run", key), ::testing::Pointwise(::testing::DoubleNear(1e-4), logged("whole", key)));
  EXPECT_THAT(logged("run", "expert_imbalance"),
              ::testing::AllOf(::testing::SizeIs(5), ::testing::Each(::testing::Gt(1))));

  // The weight changes the gradient, and is no part of the loss that is reported.
  ASSERT_TRUE(ok(train_sparse("--router-aux 0 --steps 1 --out plain")));
  EXPECT_EQ(logged("plain", "loss").at(0), logged("whole", "loss").at(0));
  EXPECT_LT(logged("plain", "grad_norm").at(0), logged("whole", "grad_norm").at(0));
}

TEST_F(SparseRuns, ADenseModelRefusesTheOptionsForExperts) {
  EXPECT_TRUE(is_refusal(train("--mesh ep=2"), {"ep=2", "has none", "dp=2"}));
  EXPECT_TRUE(is_refusal(train("--router-aux 0.1"), {"--router-aux", "has none"}));
}

TEST_F(SparseRuns, AdaptersLeaveExpertsAndRoutersAlone) {
  ASSERT_TRUE(ok(train_sparse("--lora 2 --steps 2 --out one")));
  ASSERT_TRUE(ok(train_sparse("--lora 2 --steps 2 --out two --mesh ep=2 --export peft")));
  EXPECT_THAT(logged("two", "grad_norm"),
              ::testing::Pointwise(::testing::DoubleNear(1e-4), logged("one", "grad_norm")));
  // Three layers of attention and one dense MLP, which is named in full so that PEFT doesn't take it for the experts.
  EXPECT_EQ(SafetensorsFile(scratch / "peft/adapter_model.safetensors").entries.size(), 2U * (3 * 4 + 3));
  EXPECT_THAT(contents_of(scratch / "peft/adapter_config.json"), HasSubstr(R"("model.layers.1.mlp.up_proj")"));
  EXPECT_TRUE(is_refusal(train_sparse("--lora 2 --lora-targets gate"), {"\"gate\"", "routers take no adapters"}));

  const std::string name = "base_model.model.model.layers.0.mlp.experts.lora_A.weight";
  const float zero = 0;
  detail::SafetensorsWriter writer(scratch / "peft/adapter_model.safetensors", {{name, {1, 1}}});
  writer.write(name, detail::whole_region({1, 1}), reinterpret_cast<const std::byte*>(&zero));
  writer.commit();
  EXPECT_TRUE(is_refusal(train_sparse("--adapter peft"), {name, "no adapters on experts"}));
}

TEST_F(SparseRuns, ExpertsAndRoutersCanBeFrozen) {
  ASSERT_TRUE(ok(train_sparse("--freeze experts gate --steps 2 --mesh ep=2 --out run")));
  const TensorStore saved = open_checkpoint(scratch / "run").tensors();
  EXPECT_FALSE(saved.contains("layers.0.mlp.experts.gate_proj") || saved.contains("layers.0.mlp.gate.weight"));
  EXPECT_TRUE(saved.contains("layers.1.mlp.gate_proj.weight"));
}

}  // namespace
}  // namespace weft::testing
