#include "tests/cli/runs.h"
#include "weft/kernels/cpu/simd.h"

namespace weft::testing {
namespace {

using Int8Runs = Runs;

TEST_F(Int8Runs, AreRefusedWhereTheyCannotRunButCanBePlannedAnywhere) {
  const std::string without_vnni = "export WEFT_MAX_ISA=avx2\n";
  EXPECT_TRUE(is_refusal(train("--gemm-dtype fp8"), {"--device cpu", "--gemm-dtype int8"}));
  EXPECT_TRUE(is_refusal(train("--gemm-dtype int8 --dtype f32"), {"--dtype bf16"}));
  EXPECT_TRUE(is_refusal(train("--gemm-dtype int8", without_vnni), {"VNNI"}));
  const Outcome plan = weft("plan --model model.json --device cpu --gemm-dtype int8 --program 0", without_vnni);
  EXPECT_TRUE(ok(plan));
  EXPECT_THAT(plan.out, ::testing::HasSubstr("quantize"));
}

TEST_F(Int8Runs, ArePlannedWithAFrozenBaseThatIsRoundedAlready) {
  const Outcome plan = weft("plan --model model.json --device cpu --gemm-dtype int8 --lora 2 --program 0");
  EXPECT_TRUE(ok(plan));
  EXPECT_THAT(plan.out, ::testing::HasSubstr("linear"));
  EXPECT_THAT(plan.out, ::testing::Not(::testing::HasSubstr("quantize")));
}

TEST_F(Int8Runs, ResumeExactlyUntilTheOptionIsChanged) {
  if (!detail::cpu::has_vnni()) GTEST_SKIP() << "this CPU has neither AVX-512 VNNI nor AVX-VNNI";
  ASSERT_TRUE(ok(train("--gemm-dtype int8 --decay-steps 4 --steps 4 --out whole")));
  ASSERT_TRUE(ok(train("--gemm-dtype int8 --decay-steps 4 --steps 2 --out parts")));
  ASSERT_TRUE(ok(weft("train --steps 3 --out parts")));
  EXPECT_THAT(weft("train --steps 4 --out parts --gemm-dtype none").out, ::testing::HasSubstr("gemm-dtype"));
  const std::vector<double> whole = logged("whole", "grad_norm"), parts = logged("parts", "grad_norm");
  EXPECT_EQ(parts.at(2), whole.at(2));
  EXPECT_NE(parts.at(3), whole.at(3));
  EXPECT_TRUE(ok(weft("verify --model model.json --seq 16 --device cpu --gemm-dtype int8 --mesh dp=2,tp=2")));
}

TEST_F(Int8Runs, ExportAFrozenBaseAsItsFilesHaveIt) {
  if (!detail::cpu::has_vnni()) GTEST_SKIP() << "this CPU has neither AVX-512 VNNI nor AVX-VNNI";
  for (const std::string type : {"int8", "none"}) {
    ASSERT_TRUE(
        succeeds(fmt::format("{}--dtype bf16 --gemm-dtype {} --lora 2 --lr 0 --steps 1 --mesh dp=2 --merge --export {}",
                             train_fixture("llama"), type, scratch / type)));
  }
  EXPECT_EQ(contents_of(scratch / "int8/model.safetensors"), contents_of(scratch / "none/model.safetensors"));
}

}  // namespace
}  // namespace weft::testing
