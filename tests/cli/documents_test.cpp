#include <fmt/ranges.h>

#include <filesystem>
#include <numeric>

#include "tests/cli/runs.h"

namespace weft::testing {
namespace {

using ::testing::DoubleNear;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Pointwise;

/// examples.jsonl has documents of 3 to 9 tokens, whose first two have no label: 35 inputs and 28 targets in all.
class Examples : public Runs {
 protected:
  void SetUp() override {
    if (!is_file(WEFT_PYTHON)) GTEST_SKIP() << "There is no python3.";
    std::filesystem::copy("tests/fixtures/llama", scratch / "model");
    std::string lines;
    for (int length = 3; length <= 9; ++length) {
      std::vector<int> ids(length);
      std::iota(ids.begin(), ids.end(), 3 * length);
      lines += fmt::format("{{\"input_ids\": [{}], \"labels\": [-100, -100, {}]}}\n", fmt::join(ids, ","),
                           fmt::join(ids.begin() + 2, ids.end(), ","));
    }
    scratch.write("examples.jsonl", lines);
  }

  Outcome run(const std::string& options) const {
    const std::string python = std::filesystem::path(WEFT_PYTHON).parent_path();
    Outcome outcome = weft("train --model model --lr 0.01 --device cpu --threads 1 " + options,
                           fmt::format("export PATH='{}' XDG_CACHE_HOME=$PWD/cache", python));
    outcome.err.erase(0, outcome.err.find("weft: "));
    return outcome;
  }
  JsonField json(const std::string& name) const { return JsonField::parse(contents_of(scratch / name), name); }
};

TEST_F(Examples, AnyPackingOfAllTheDocumentsGivesTheSameSteps) {
  const std::string all = "--data examples.jsonl --validation examples.jsonl --batch 7 --epochs 2 ";
  const Outcome one_row = run(all + "--out a");
  ASSERT_TRUE(ok(one_row));
  EXPECT_THAT(one_row.out,
              HasSubstr("7 documents of up to 9 tokens, 42 tokens in all and 28 with a label, in 1 row that is"));
  EXPECT_THAT(one_row.out, HasSubstr("context | 9 10\n  trained | 11\n"));
  ASSERT_TRUE(ok(run(all + "--out b --seq 8 --mesh dp=2")));
  EXPECT_THAT(logged("b", "targets"), ElementsAre(28, 28));
  EXPECT_THAT(logged("b", "tokens"), ElementsAre(35, 35));
  EXPECT_NEAR(logged("b", "tokens_per_second")[0] * logged("b", "step_seconds")[0], 35, 1e-6);
  for (const char* key : {"loss", "grad_norm", "validation_loss"})
    EXPECT_THAT(logged("b", key), Pointwise(DoubleNear(2e-5), logged("a", key))) << key;
}

TEST_F(Examples, CuttingSaysHowManyLabelsAreLeftAndIsRefusedIfNoneAre) {
  const std::string cut = "--data examples.jsonl --too-long cut --steps 1 --seq ";
  EXPECT_THAT(run(cut + "4").out, HasSubstr("are cut: 4. That leaves 18 tokens with a label."));
  EXPECT_TRUE(is_refusal(run(cut + "1"), {"no token of examples.jsonl has a label", "--seq"}));
}

TEST_F(Examples, RecomputeWhatIsCheapUnlessToldOtherwise) {
  const std::string rows = "--data examples.jsonl --seq 256 --steps 1 ";
  ASSERT_TRUE(ok(run(rows + "--out plain")));
  ASSERT_TRUE(ok(run(rows + "--out kept --recompute none")));
  EXPECT_LT(logged("plain", "peak_bytes"), logged("kept", "peak_bytes"));
  EXPECT_EQ(logged("plain", "grad_norm"), logged("kept", "grad_norm"));
}

TEST_F(Examples, AStepWithNoLabelHasNoLoss) {
  scratch.write("one.jsonl", R"({"input_ids": [3, 4, 5, 6, 7], "labels": [-100, -100, -100, 6, 7]})");
  const Outcome outcome = run("--data one.jsonl --seq 2 --too-long split --no-shuffle --batch 1 --epochs 1 --out a");
  ASSERT_TRUE(ok(outcome));
  EXPECT_THAT(outcome.out, HasSubstr("1 document of"));
  EXPECT_THAT(outcome.out, HasSubstr("step 1/2  loss none"));
  const std::string log = contents_of(scratch / "a/metrics.jsonl");
  EXPECT_THAT(log, ::testing::StartsWith(R"({"step": 1, "loss": null, "grad_norm": null,)"));
  EXPECT_THAT(log, ::testing::ContainsRegex("\"skipped\": true.\n.\"step\": 2, \"loss\": [1-9]"));
}

TEST_F(Examples, AResumeTakesTheSameRowsAndRefusesOthers) {
  const std::string rows = "--data examples.jsonl --seq 6 --batch 2 --epochs 2 --decay-steps 9 ";
  EXPECT_TRUE(is_refusal(run(rows), {"2 of the 7 documents in examples.jsonl", "--seq 8", "--too-long"}));
  ASSERT_TRUE(ok(run(rows + "--too-long split --out whole")));
  ASSERT_TRUE(ok(run(rows + "--too-long split --out parts --steps 2")));
  EXPECT_TRUE(is_refusal(run("--out parts --epochs 2 --too-long cut"), {"other data"}));
  ASSERT_TRUE(ok(run("--out parts --epochs 2")));
  EXPECT_EQ(logged("parts", "loss"), logged("whole", "loss"));
  EXPECT_EQ(logged("parts", "tokens_seen").back(), 2 * 28);
}

TEST_F(Examples, AStreamCanKeepItsDocumentsApartToo) {
  const auto eos = static_cast<uint16_t>(json("model/config.json")["eos_token_id"].integer(0, 100));
  scratch.write("stream.bin", bytes_of<uint16_t>({7, 8, eos, 9, 10, 11, eos}));
  scratch.write("two.jsonl", fmt::format(R"({{"input_ids": [7, 8, {0}]}} {{"input_ids": [9, 10, 11, {0}]}})", eos));
  ASSERT_TRUE(ok(run("--data stream.bin --token-bits 16 --mask-documents --seq 6 --epochs 1 --out a")));
  ASSERT_TRUE(ok(run("--data two.jsonl --epochs 1 --out b")));
  EXPECT_THAT(logged("a", "targets"), ElementsAre(5));
  EXPECT_THAT(logged("a", "loss"), Pointwise(DoubleNear(1e-5), logged("b", "loss")));
  EXPECT_TRUE(is_refusal(train("--mask-documents"), {"none is known for text.txt"}));
}

TEST_F(Examples, AnExportHasTheTemplateOfItsDataAndStopsWhereRepliesEnd) {
  // The fixture, as if a template had made it, and with ids that this model has.
  std::string file = contents_of("tests/fixtures/documents-v1/documents.bin");
  const size_t notes_start = file.find(R"({"targets")");
  const std::string notes =
      R"({"targets": 6, "left_out": 0, "digest": "", "largest": 12, "largest_record": 1, "sample": "",
                                "train_on": "replies", "chat_template": "{{ a }}\n", "stops": [12],
                                "reasoning_left_out": 2})";
  file.replace(notes_start, std::string::npos, notes).replace(40, 8, bytes_of<int64_t>({std::ssize(notes)}));
  file.replace(file.find(bytes_of<int32_t>({70000})), 4, bytes_of<int32_t>({12}));
  scratch.write("chats.bin", file);

  const Outcome tuned = run("--data chats.bin --steps 1 --export tuned");
  ASSERT_TRUE(ok(tuned));
  EXPECT_THAT(tuned.out, HasSubstr("reasoning the chat template leaves out: 2."));
  EXPECT_EQ(contents_of(scratch / "tuned/chat_template.jinja"), "{{ a }}\n");
  const std::vector<JsonField> stops = json("tuned/generation_config.json")["eos_token_id"].elements();
  ASSERT_EQ(stops.size(), 2U);
  EXPECT_EQ(stops[0].integer(0, 100), json("model/generation_config.json")["eos_token_id"].integer(0, 100));
  EXPECT_EQ(stops[1].integer(0, 100), 12);

  scratch.write("other.bin", file.replace(file.find("{{ a }}"), 7, "{{ b }}"));
  EXPECT_TRUE(is_refusal(run("--data chats.bin --validation other.bin"), {"other.bin", "another chat template"}));
  EXPECT_TRUE(is_refusal(run("--data chats.bin --train-on all"), {"made with --train-on replies"}));
}

}  // namespace
}  // namespace weft::testing
