#include <fmt/format.h>
#include <gmock/gmock.h>

#include <cmath>
#include <filesystem>

#include "tests/cli/command.h"

namespace weft::testing {

using namespace detail;

namespace {

using ::testing::ContainsRegex;
using ::testing::DoubleNear;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Pointwise;

std::string copy_of_llama(const Scratch& scratch, const std::string& name) {
  std::filesystem::copy("tests/fixtures/llama", scratch / name);
  return scratch / name;
}

TEST(TrainCommand, LearnsTextAsBytesAndReportsEachStep) {
  const Scratch scratch;
  std::string text;
  for (int line = 0; line < 20; ++line) text += "the same line again\n";
  const std::string config =
      scratch.write("config.json", R"({"model_type": "llama", "vocab_size": 300, "hidden_size": 16,
      "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2})");
  const std::string data = fmt::format("train --data {} --seq 8 --batch 2 --device cpu", scratch.write("a.txt", text));
  const std::string metrics = scratch / "logs/metrics.jsonl";
  const Outcome outcome = Command(fmt::format("{} --model {} --lr 0.02 --warmup 2 --metrics {} --export {}", data,
                                              config, metrics, scratch / "hf"))
                              .wait();
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.out,
              ContainsRegex("step 25/25  loss [0-9.]+  [0-9]+ tokens/s  [0-9.]+ MiB/rank  0:00:00 left\n"));

  const std::vector<double> loss = metric(metrics, "loss"), lr = metric(metrics, "lr");
  ASSERT_EQ(loss.size(), 25U);  // One pass over 49 samples.
  EXPECT_NEAR(loss.front(), std::log(300), 0.1);
  EXPECT_LT(loss.back(), 3);
  EXPECT_THAT((std::vector{lr[0], lr[1], lr[24]}), Pointwise(DoubleNear(1e-12), {0.01, 0.02, 0.002}));
  EXPECT_DOUBLE_EQ(metric(metrics, "tokens_per_second")[3], 16 / metric(metrics, "step_seconds")[3]);
  EXPECT_TRUE(
      succeeds(fmt::format("{} --model {} --steps 1", data, scratch / "hf")));  // It remembers that it reads bytes.
}

TEST(TrainCommand, EachMistakeGetsOneMessageBeforeTraining) {
  const Scratch scratch;
  const std::string train = train_fixture() + "--steps 1 --metrics " + scratch / "metrics.jsonl ";
  EXPECT_TRUE(refuses(train + "--mesh dp=2,xp=2", {"\"xp\"", "replicate"}));
  EXPECT_TRUE(refuses(train + "--mesh dp=0", {"dp"}));
  EXPECT_TRUE(refuses(train + "--mesh dp=2,dp=2", {"dp"}));
  EXPECT_TRUE(refuses(train + "--dtype f16", {"--dtype", "bf16"}));
  EXPECT_TRUE(refuses(train + "--batch 0", {"--batch", "from 1"}));
  EXPECT_TRUE(refuses(train + "--batch 2.5", {"--batch", "whole number"}));
  EXPECT_TRUE(refuses(train + "--batch 9999999", {"--batch 9999999 of --seq 16"}));
  EXPECT_TRUE(refuses(train + "--lr nan", {"--lr"}));
  EXPECT_TRUE(refuses(train + "--frobnicate", {"--frobnicate", "weft train --help"}));
  EXPECT_TRUE(refuses(train + "--out ''", {"--out", "empty"}));
  EXPECT_TRUE(refuses(train + "--seq 1000", {"tokens.bin has 593 tokens", "1001"}));
  EXPECT_TRUE(refuses(train + "--model nowhere", {"nowhere", "tiny"}));
  EXPECT_TRUE(refuses(train + "--data nowhere.bin", {"nowhere.bin", "No such file"}));
  EXPECT_TRUE(refuses(train + "--token-bits 16 --data " + scratch.write("bad.bin", bytes_of<uint16_t>({1, 67})),
                      {"bad.bin", "offset 1 ", "vocabulary of 67"}));
  EXPECT_TRUE(refuses(train + "--mesh dp=2 --export " + scratch / "bad.bin/folder", {"bad.bin/folder"}));
  EXPECT_TRUE(refuses("train --model tiny", {"--data"}));
  EXPECT_TRUE(metric(scratch / "metrics.jsonl", "step").empty());
}

TEST(TrainCommand, NeverOverwritesWhatItDidNotWrite) {
  const Scratch scratch;
  const std::string model = copy_of_llama(scratch, "model"), train = train_fixture() + "--steps 1 ";
  EXPECT_TRUE(refuses(train + "--export " + model, {"didn't export"}));
  EXPECT_TRUE(refuses(fmt::format("{0} --model {1} --export {1}/.", train, model), {"overwrite the --model"}));
  EXPECT_TRUE(refuses(train + "--metrics " + model + "/config.json", {"--metrics", "something else"}));
  for (const std::string name : {"/config.json", "/model.safetensors"}) {
    EXPECT_TRUE(contents_of(model + name) == contents_of("tests/fixtures/llama" + name));
  }
}

TEST(TrainCommand, AnExportSparesACheckpointAndAnotherConfig) {
  const Scratch scratch;
  const std::string config = scratch.write("config.json", "{}"), step = scratch / "run/step-00000000";
  ASSERT_TRUE(succeeds(train_fixture() + "--steps 0 --out " + scratch / "run"));
  EXPECT_TRUE(refuses(fmt::format("export {0} {0}", step), {"is a checkpoint"}));
  EXPECT_TRUE(refuses(fmt::format("export {} {}", step, scratch.path()), {"didn't export"}));
  EXPECT_EQ(contents_of(config), "{}");
}

TEST(TrainCommand, FreshWeightsThatLearnTokensTakeTheTokenizerBesideTheirConfig) {
  const Scratch scratch;
  const std::string model = copy_of_llama(scratch, "model");
  scratch.write("model/tokenizer.json", "{}");
  const std::string options = fmt::format("--model {}/config.json --steps 0 --export {}", model, scratch / "out");
  ASSERT_TRUE(succeeds(train_fixture() + options));
  EXPECT_TRUE(is_file(scratch / "out/tokenizer.json"));
  const std::string text = scratch.write("digits.txt", std::string(99, '7'));
  ASSERT_TRUE(succeeds(fmt::format("train --device cpu --seq 16 --overwrite --data {} {}", text, options)));
  EXPECT_THAT(contents_of(scratch / "out/tokenizer.json"), HasSubstr("ByteLevel"));
}

TEST(TrainCommand, ExportsToAnEmptyFolderNamedLikeThePreset) {
  const Scratch scratch;
  Command command("train --model tiny --device cpu --steps 0 --export tiny", "cd " + scratch.path() + "; mkdir tiny");
  EXPECT_EQ(command.wait().status, 0);
  EXPECT_TRUE(is_file(scratch / "tiny/model.safetensors"));
}

TEST(TrainCommand, ABadHeldOutTokenIsFoundBeforeTheFirstStep) {
  const Scratch scratch;
  std::string tokens(size_t{9} << 20, '\0');  // So many that the fingerprint reads only some.
  tokens[34'000] = 99;
  EXPECT_TRUE(refuses(fmt::format("{} --steps 1 --token-bits 16 --validation {} --metrics {}", train_fixture(),
                                  scratch.write("held-out.bin", tokens), scratch / "metrics.jsonl"),
                      {"held-out.bin", "offset 17000 "}));
  EXPECT_FALSE(is_file(scratch / "metrics.jsonl"));
}

TEST(TrainCommand, ValidationCountsEachSampleOnceOnAnyMesh) {
  for (const int samples : {5, 1}) {
    const Scratch scratch;
    const std::string tokens = contents_of("tests/fixtures/tokens.bin").substr(1024, 2 * (16 * samples + 9));
    const std::string score = fmt::format("{} --steps 0 --token-bits 16 --validation {} --metrics ", train_fixture(),
                                          scratch.write("held-out.bin", tokens));
    ASSERT_TRUE(succeeds(score + scratch / "one --batch 1"));
    ASSERT_TRUE(succeeds(score + scratch / "two --mesh dp=2"));
    const double loss = metric(scratch / "one", "validation_loss").at(0);
    EXPECT_THAT(metric(scratch / "two", "validation_tokens"), ElementsAre(16 * samples));
    EXPECT_THAT(metric(scratch / "two", "validation_loss"), ElementsAre(DoubleNear(loss, 1e-5)));
    EXPECT_THAT(metric(scratch / "two", "validation_perplexity"), ElementsAre(DoubleNear(std::exp(loss), 1e-2)));
  }
}

TEST(TrainCommand, ValidatesAtAnIntervalAndAtTheEndWithoutChangingTraining) {
  const Scratch scratch;
  const std::string train = train_fixture() + "--steps 3 --batch 20 --metrics ";
  ASSERT_TRUE(succeeds(train + scratch / "plain"));
  ASSERT_TRUE(succeeds(train + scratch / "validated --validation tests/fixtures/tokens.bin --validate-every 2"));
  EXPECT_EQ(metric(scratch / "validated", "loss"), metric(scratch / "plain", "loss"));
  EXPECT_THAT(metric(scratch / "validated", "validation_tokens"), ElementsAre(592, 592));
}

TEST(TrainCommand, StopsWhenGradientsKeepBeingNonFinite) {
  const Scratch scratch;
  const std::string model = copy_of_llama(scratch, "model");
  std::string weights = contents_of(model + "/model.safetensors");
  scratch.write("model/model.safetensors", weights.replace(weights.size() - 4, 4, bytes_of<float>({NAN})));
  EXPECT_TRUE(
      refuses(fmt::format("{} --model {} --steps 50 --mesh dp=2 --metrics {}", train_fixture(), model, scratch / "m"),
              {"not been finite since step 1"}));
  EXPECT_EQ(metric(scratch / "m", "step").size(), 10U);
  EXPECT_THAT(contents_of(scratch / "m"), HasSubstr(R"("grad_norm": null)"));
  EXPECT_TRUE(
      refuses(fmt::format("{} --model {} --steps 3", train_fixture(), model), {"not been finite since step 1"}));
}

}  // namespace
}  // namespace weft::testing
