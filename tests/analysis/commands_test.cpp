#include <fmt/format.h>
#include <gmock/gmock.h>

#include <cmath>
#include <cstring>

#include "tests/cli/command.h"
#include "weft/cli/loss_plot.h"

namespace weft::testing {

using namespace detail;

namespace {

using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using ::testing::Not;

/// The options of `train_fixture`, for another command.
std::string on_fixture(const std::string& command) { return command + train_fixture().substr(std::strlen("train")); }

std::string output_of(const std::string& arguments) {
  const Outcome outcome = Command(arguments).wait();
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  return outcome.out;
}

/// A model whose activations take megabytes for each token, and whose state takes 48 MiB for each unit of `hidden`.
std::string wide_model(const Scratch& scratch, int hidden) {
  return scratch.write("config.json", fmt::format(R"({{"model_type": "llama", "vocab_size": 300, "hidden_size": {},
      "intermediate_size": 1048576, "num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 2}})",
                                                  hidden));
}

TEST(PlanCommand, GivesThePeakThatTrainingThenReports) {
  const Scratch scratch;
  const std::string options = "--mesh dp=2,tp=2 --micro-batch 1 --recompute block --steps 1 --metrics " + scratch / "m";
  const JsonField plan = JsonField::parse(output_of(on_fixture("plan") + options + " --json"), "the plan");
  EXPECT_TRUE(plan["collectives_match"].boolean());
  EXPECT_TRUE(list_folder(scratch.path()).empty());

  ASSERT_TRUE(succeeds(train_fixture() + options));
  const JsonField first = plan["ranks"].elements()[0];
  const double workspace = metric(scratch / "m", "peak_bytes").at(0) - first["peak_bytes"].number(1, 1e9);
  EXPECT_GE(workspace, 0);
  EXPECT_LE(workspace, first["allowances"]["workspace"].number(1, 1e9));
}

TEST(PlanCommand, PlansForGpusThatAreNotThereAndLabelsWhatIsNotExact) {
  const std::string text = output_of("plan --model tiny --mesh pp=2,dp=64,tp=2 --batch 128 --hardware a100");
  EXPECT_THAT(text, ContainsRegex("in bf16 on cuda.*allowance: CUDA context.*dp=64: reduce_scatter.*collectives match"
                                  ".*can't deadlock.*the bubble.*Estimate for A100.*It fits in 79.0 GiB"));
  EXPECT_THAT(output_of("plan --model tiny --mesh tp=2 --program 1"), HasSubstr("Rank 1, update:\n"));
}

TEST(PlanCommand, GivesMfuAndTheTimeForSomeTokensFromAConfigAlone) {
  const Scratch scratch;
  scratch.write("config.json",
                R"({"model_type": "llama", "vocab_size": 300, "hidden_size": 64, "intermediate_size": 128,
                                   "num_hidden_layers": 1, "num_attention_heads": 1})");
  const std::string plan =
      "plan --data absent.jsonl --tokenizer absent --batch 4 --seq 32 --mesh dp=2 --model " + scratch.path();
  const double flops = 4 * 32 * 6 * (4 * 64 * 64 + 3 * 64 * 128 + 32 * 64 + 300 * 64);
  for (const auto& [card, peak] :
       {std::pair{"H200", 989e12}, {"a100-40gb", 312e12}, {"l40s", 362e12}, {"rtx-4090", 165e12}}) {
    const JsonField estimate =
        JsonField::parse(output_of(plan + " --json --tokens 2B --hardware " + card), card)["estimate"];
    const double step = estimate["step_seconds"].number(0, 1);
    EXPECT_NEAR(estimate["mfu"].number(0, 1) * 2 * peak * step / flops, 1, 1e-9);
    EXPECT_NEAR(estimate["run_seconds"].number(0, 1e9) / step, 2e9 / (4 * 32), 1e-3);
  }
  EXPECT_THAT(output_of(plan + " --hardware l40s --steps 1000000"),
              ContainsRegex("% MFU.*128M tokens take.*in 44.0 GiB"));
}

TEST(PlanCommand, NamesWhatTakesTheMemoryAndWhatWouldFit) {
  const Scratch scratch;
  const std::string large = "plan --hardware h100 --model " + wide_model(scratch, 2048);
  const Outcome search = Command(large + " --devices 1").wait();
  EXPECT_TRUE(
      is_refusal(search, {"state alone take 108.0 GiB", " GPUs with 79.0 GiB free each, these would fit:\n  --mesh"}));
  EXPECT_THAT(search.err, Not(ContainsRegex("shorter|With --seq")));
  EXPECT_THAT(output_of(large), ContainsRegex("does not fit.*state alone take 108.0 GiB.*these would fit"));
  EXPECT_TRUE(refuses("plan --devices 1 --seq 16384 --model " + wide_model(scratch, 2), {"a step ", "With --seq "}));
}

TEST(PlanCommand, SearchesAndVerifiesOverEpAndCp) {
  const std::string model = " --model tests/fixtures/qwen3_moe --batch 2 --seq 16 ";
  EXPECT_THAT(output_of("plan --devices 4 --top 100" + model),
              ::testing::AllOf(HasSubstr("M active)"), HasSubstr("dp=1,ep=4"), HasSubstr("dp=1,ep=2,cp=2")));
  EXPECT_THAT(output_of("verify --device cpu --mesh ep=2,cp=2,tp=2 --threads 1" + model), HasSubstr("agrees"));
}

TEST(PlanCommand, ASearchEndsWithACommandThatRuns) {
  const Scratch scratch;
  const std::string rates = scratch.write("rates.json", R"({"benchmarks": [
      {"name": "gemm_forward/f32", "GFLOP/s": 1}, {"name": "attention/f32", "GFLOP/s": 1}, {"name": "copy/f32", "GB/s": 1},
      {"name": "all_gather/dp=2/8", "bytes": 8, "algbw_GB/s": 1, "busbw_GB/s": 1}]})");
  const std::string text = output_of(fmt::format("{} --steps 1 --no-shuffle --metrics \"{}\" --devices 2 --hardware {}",
                                                 on_fixture("plan"), scratch / "it's; here", rates));
  EXPECT_THAT(text, HasSubstr("Times are estimates"));
  const size_t command = text.rfind("weft train") + std::strlen("weft ");
  ASSERT_TRUE(succeeds(text.substr(command, text.size() - 1 - command))) << text;
  EXPECT_EQ(metric(scratch / "it's; here", "loss").size(), 1U);
}

TEST(PlanCommand, RefusesWhatItCannotAnswer) {
  EXPECT_TRUE(refuses("plan --model tiny --hardware v100", {"h100, h200", "v100"}));
  EXPECT_TRUE(refuses("plan --model tiny --hardware h100 --tokens 3X", {"--tokens", "3X", "300B"}));
  EXPECT_TRUE(refuses("plan --model tiny --devices 2 --mesh dp=2", {"--devices", "--mesh"}));
  EXPECT_TRUE(refuses("plan --model tiny --devices 2 --device cpu", {"kernels_bench"}));
  EXPECT_TRUE(refuses("plan --model tiny --devices 1 --memory 0.01", {"fits on no mesh", "10.2 MiB"}));
  EXPECT_TRUE(refuses("plan --model tiny --mesh dp=2 --program 2", {"no rank 2"}));
}

TEST(VerifyCommand, PassesARightMeshAndFailsPastTheTolerance) {
  EXPECT_THAT(output_of(on_fixture("verify") + "--mesh pp=2,tp=2 --micro-batch 1"),
              HasSubstr("agrees with one device"));
  EXPECT_TRUE(refuses("verify --model tests/fixtures/llama --device cpu --seq 8 --mesh tp=2 --tolerance 0",
                      {"differs from one device", "layers.0", "on tp"}));
}

TEST(TrainCommand, ReportsMemoryBeforeItAllocatesWithOptionsThatFit) {
  const Scratch scratch;
  const std::string train = fmt::format("train --data {} --device cpu --seq 2 --metrics {} --model ",
                                        scratch.write("a.txt", "some words"), scratch / "m");
  EXPECT_TRUE(refuses(train + wide_model(scratch, 2) + " --batch 1000000 --mesh dp=2",
                      {"out of memory", "TiB", "2 ranks", "is free", "would fit:\n  --mesh dp=2 --micro-batch "}));
  EXPECT_TRUE(refuses(train + wide_model(scratch, 1 << 20), {"out of memory", "48.0 TiB", "more devices"}));
  EXPECT_FALSE(is_file(scratch / "m"));
}

TEST(TrainCommand, TracesAFewStepsAndOverwritesOnlyATrace) {
  const Scratch scratch;
  const std::string train = train_fixture() + "--mesh dp=2 --trace ", trace = scratch / "new/trace.json";
  EXPECT_THAT(output_of(train + trace + " --steps 6"), ContainsRegex("time went.* 3 steps.*a step.*steps 3 to 5"));
  const std::string text = output_of(train + trace + " --steps 1");
  EXPECT_THAT(text, HasSubstr("steps 1 to 1"));
  EXPECT_THAT(text, Not(HasSubstr("│")));
  EXPECT_GT(JsonField::parse(contents_of(trace), trace)["traceEvents"].elements().size(), 100U);

  EXPECT_TRUE(refuses(train + scratch.write("notes", "mine"), {"would overwrite", "notes"}));
  EXPECT_EQ(contents_of(scratch / "notes"), "mine");
}

TEST(LossPlot, RunsFromTheFirstLossToTheLast) {
  cli::LossPlot plot({11, 1011});
  plot.add(11, 9);
  EXPECT_EQ(plot.draw(), "");
  plot.add(500, NAN);
  plot.add(1010, 1);
  const std::string picture = plot.draw();
  EXPECT_EQ(std::ranges::count(picture, '\n'), 8);
  EXPECT_THAT(picture, ::testing::StartsWith("        9 │⠉"));
  EXPECT_THAT(picture, ContainsRegex("\n        1 │ {50,}[^ ]*⣀\n +step 11 +1010$"));
}

}  // namespace
}  // namespace weft::testing
