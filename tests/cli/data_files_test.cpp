#include <fmt/format.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <filesystem>
#include <list>

#include "tests/cli/command.h"

namespace weft::testing {

using namespace detail;

namespace {

using ::testing::HasSubstr;

/// Commands run in a scratch folder with a cache of its own, and a python3 that counts how often it is started.
class DataFiles : public ::testing::Test {
 protected:
  DataFiles() {
    make_folder(scratch / "bin");
    const std::string python = scratch.write(
        "bin/python3", fmt::format("#!/bin/sh\necho >>{}\nexec '{}' \"$@\"\n", scratch / "starts", WEFT_PYTHON));
    std::filesystem::permissions(python, std::filesystem::perms::owner_all);
    scratch.write("starts", "");
    std::filesystem::copy("tests/fixtures/llama", scratch / "model");
    std::filesystem::copy("tests/fixtures/tokenized-v1", scratch / "tokenized");
    make_folder(scratch / "fresh");
    write_config("fresh/config.json", R"("vocab_size": 256)");
  }

  void write_config(const std::string& name, const std::string& settings) const {
    scratch.write(name, fmt::format(R"({{"model_type": "llama", "hidden_size": 8, "intermediate_size": 8,)"
                                    R"("num_hidden_layers": 1, "num_attention_heads": 2, {}}})",
                                    settings));
  }
  void give_the_model_its_tokenizer() const {
    for (const std::string name : {"/tokenizer.json", "/tokenizer_config.json"})
      scratch.write("model" + name, contents_of(scratch / "tokenized" + name));
  }

  std::string prelude() const {
    return fmt::format("cd {0}; export PATH={0}/bin XDG_CACHE_HOME={0}/cache", scratch.path());
  }
  static std::string train(const std::string& options) { return "train --device cpu --seq 8 --steps 1 " + options; }
  /// Without the line that announces tokenising.
  Outcome run(const std::string& options) const {
    Outcome outcome = Command(train(options), prelude()).wait();
    outcome.err.erase(0, outcome.err.find("weft: "));
    return outcome;
  }
  /// Of the first step, which takes all of a short text.
  double loss(const std::string& options) const {
    remove_path(scratch / "metrics");
    const Outcome outcome = run(options + " --batch 16 --metrics metrics");
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return metric(scratch / "metrics", "loss").at(0);
  }
  size_t python_starts() const { return contents_of(scratch / "starts").size(); }
  JsonField json(const std::string& name) const { return JsonField::parse(contents_of(scratch / name), name); }

  Scratch scratch;
};

class DataFilesWithPython : public DataFiles {
  void SetUp() override {
    if (!is_file(WEFT_PYTHON)) GTEST_SKIP() << "There is no python3.";
  }
};

class DataFilesWithTransformers : public DataFiles {
  void SetUp() override {
    if (WEFT_SANITIZED) GTEST_SKIP() << "Importing transformers takes seconds, so only the plain build does it.";
    const std::string probe =
        fmt::format("'{}' -c 'import importlib.util as util; exit(not util.find_spec(\"transformers\"))'", WEFT_PYTHON);
    if (std::system(probe.c_str()) != 0) GTEST_SKIP() << "WEFT_PYTHON has no transformers.";  // NOLINT
  }
};

TEST_F(DataFilesWithPython, RecordsAreReadAsTheirTextOnceAndAgainWhenTheyChange) {
  const auto loss_on = [&](const std::string& name) { return loss("--model fresh/config.json --data " + name); };
  make_folder(scratch / "set");
  for (const char* word : {"first", "other"}) {
    scratch.write("a.txt", fmt::format("the {} record\nand the second\n", word));
    scratch.write("set/it's",
                  fmt::format("{{\"text\": \"the {} record\"}}\r\n\r\n{{\"text\": \"and the second\"}}", word));
    EXPECT_EQ(loss_on("set"), loss_on("a.txt"));
    EXPECT_EQ(loss_on("set"), loss_on("a.txt"));
  }
  EXPECT_EQ(python_starts(), 2U);
  EXPECT_EQ(list_folder(scratch / "set").size(), 1U);

  scratch.write("set/more", R"({"messages": [], "body": "a"})");
  EXPECT_TRUE(is_refusal(run("--model tiny --data set"), {"set/more: line 1", "example"}));
  EXPECT_TRUE(is_refusal(run("--model tiny --data set/more --field body"), {"has 2 tokens"}));
}

TEST_F(DataFilesWithPython, NothingThatARunWritesIsReadAsItsData) {
  make_folder(scratch / "set");
  scratch.write("set/a.txt", "the one and only document");
  const std::string model = "--model " + scratch / "fresh/config.json";
  for (const char* output : {"--out set/run", "--export set/a/b", "--metrics set/log"})
    EXPECT_TRUE(is_refusal(run(fmt::format("{} --data set {}", model, output)), {"lies in the --data"}));
  EXPECT_TRUE(is_refusal(run(model + " --data './set/*:1' --out set/run"), {"lies in the --data"}));
  EXPECT_EQ(run(model + " --data 'set/*.txt' --metrics set/log").status, 0);
  remove_path(scratch / "set/log");
  EXPECT_EQ(list_folder(scratch / "set").size(), 1U);

  ASSERT_EQ(Command(train(model + " --data . --steps 2 --save-every 1"), prelude() + "; cd set").wait().status, 0);
  const std::string folder = "set/" + std::ranges::min(list_folder(scratch / "set"));
  EXPECT_TRUE(is_refusal(Command("export " + folder + " set/model", prelude()).wait(), {"lies in the --data"}));
  EXPECT_EQ(run("--steps 3 --out " + folder).status, 0);
}

TEST_F(DataFilesWithPython, OfManyProcessesOneDoesTheWork) {
  scratch.write("a.jsonl", R"({"text": "the one and only record"})");
  std::list<Command> jobs;
  for (int job = 0; job < 3; ++job) jobs.emplace_back(train("--model fresh/config.json --data a.jsonl"), prelude());
  for (Command& job : jobs) EXPECT_EQ(job.wait().status, 0);
  EXPECT_EQ(python_starts(), 1U);
}

TEST_F(DataFiles, WhatTokenisingLacksIsNamed) {
  EXPECT_TRUE(is_refusal(run("--model tiny --data tokenized/text.txt --tokenizer nowhere"), {"--tokenizer nowhere"}));
  give_the_model_its_tokenizer();
  remove_path(scratch / "bin/python3");
  EXPECT_TRUE(is_refusal(run("--model model --data tokenized/text.txt"), {"needs python3"}));
  remove_path(scratch / "cache");
  scratch.write("cache", "");
  EXPECT_TRUE(is_refusal(run("--model model --data tokenized/text.txt"), {"XDG_CACHE_HOME"}));
}

TEST_F(DataFiles, ATokenFileNeedsNoPythonAndGivesFreshWeightsItsSpecialIds) {
  give_the_model_its_tokenizer();
  EXPECT_EQ(run("--model model --data tokenized/text.bin").status, 0);
  EXPECT_EQ(run("--model fresh/config.json --data tokenized/text.bin --export out").status, 0);
  EXPECT_EQ(json("out/config.json")["eos_token_id"].integer(0, 9), 1);
  EXPECT_EQ(python_starts(), 0U);

  std::string other = contents_of(scratch / "tokenized/text.bin");
  scratch.write("other.bin", other.replace(other.find(R"("vocabulary":")") + 14, 1, "x"));
  EXPECT_TRUE(is_refusal(run("--model tiny --data tokenized/text.bin other.bin"), {"other.bin with another"}));
}

TEST_F(DataFiles, WeightsRememberWhichTokensTheyLearnt) {
  std::string other = contents_of(scratch / "tokenized/text.bin");
  scratch.write("other.bin", other.replace(other.find(R"("vocabulary":")") + 14, 1, "x"));
  const std::string fresh = "--model fresh/config.json ";
  ASSERT_EQ(run(fresh + "--data tokenized/text.bin --out ids --export exported").status, 0);
  const std::string branch = "--steps 2 --out branch --resume-from ";
  for (const std::string& start :
       {branch + "ids", fresh + branch + "ids", std::string("--model ids"), std::string("--model exported")}) {
    EXPECT_TRUE(is_refusal(run(start + " --data other.bin"), {"other.bin with another"})) << start;
    EXPECT_TRUE(is_refusal(run(start + " --data tokenized/text.txt"), {"was not trained on bytes"})) << start;
  }
  EXPECT_TRUE(is_refusal(run("--out ids --steps 0 --validation other.bin"), {"other.bin with another"}));
  EXPECT_EQ(run(fresh + branch + "ids --data tokenized/text.bin tokenized/text.bin").status, 0);
  EXPECT_EQ(run("--model exported/config.json --data other.bin").status, 0);

  ASSERT_EQ(run(fresh + "--data tokenized/text.txt --out bytes").status, 0);
  const std::string from_bytes = "--steps 2 --resume-from bytes ";
  EXPECT_TRUE(is_refusal(run(from_bytes + "--tokenizer tokenized"), {"was trained on bytes"}));
  EXPECT_TRUE(is_refusal(run(fresh + from_bytes + "--data tokenized/text.bin"), {"was trained on bytes"}));
  EXPECT_EQ(python_starts(), 0U);
}

TEST_F(DataFiles, TextUnderTheNameOfABinaryFormatIsRefused) {
  for (const std::string name : {"a.npy", "a.parquet", "a.jsonl.gz"}) {
    scratch.write(name, "<html><body>404: there is nothing here</body></html>");
    EXPECT_TRUE(is_refusal(run("--model fresh/config.json --data " + name), {name, "holds text"}));
  }
}

TEST_F(DataFiles, AnExportCoversItsSequencesOrIsRefusedBeforeTraining) {
  scratch.write("fresh/modeling.py", "");
  write_config("fresh/config.json", R"("vocab_size": 256, "max_position_embeddings": 4, "eos_token_id": 9,
                                       "auto_map": {"AutoModel": "modeling.Model"})");
  const std::string options = "--model fresh/config.json --data tokenized/text.txt --export ";
  EXPECT_THAT(run(options + "out").out, HasSubstr("max_position_embeddings of 4"));
  EXPECT_EQ(json("out/config.json")["max_position_embeddings"].integer(0, 99), 8);
  EXPECT_FALSE(json("out/config.json")["eos_token_id"]);
  EXPECT_TRUE(is_file(scratch / "out/modeling.py"));

  write_config("fresh/config.json", R"("vocab_size": 256, "num_attention_heads": 3, "head_dim": 4)");
  const Outcome outcome = run(options + "odd");
  EXPECT_TRUE(is_refusal(outcome, {"hidden size (8)", "heads (3)"}));
  EXPECT_EQ(outcome.out, "");
}

TEST_F(DataFiles, SubfoldersOfTheSourcePassThroughACheckpointAndTheRunsDataDoesNot) {
  make_folder(scratch / "model/additional_chat_templates");
  scratch.write("model/additional_chat_templates/tools.jinja", "a template");
  std::filesystem::copy(scratch / "tokenized/text.bin", scratch / "model");
  ASSERT_EQ(run("--model model --data model/text.bin --out run").status, 0);
  ASSERT_TRUE(succeeds(fmt::format("export {} {}", scratch / "run", scratch / "out")));
  EXPECT_EQ(contents_of(scratch / "out/additional_chat_templates/tools.jinja"), "a template");
  EXPECT_FALSE(is_file(scratch / "out/text.bin"));
}

TEST_F(DataFilesWithTransformers, TextIsTokenisedForTheModelAndOtherTokensAreRefused) {
  give_the_model_its_tokenizer();
  const double expected = loss("--model model --data tokenized/text.bin");
  EXPECT_EQ(loss("--model model --data tokenized/text.txt"), expected);
  EXPECT_EQ(loss("--model model --data tokenized/text.txt --out run"), expected);
  EXPECT_EQ(run("--out run --steps 2").status, 0);
  EXPECT_EQ(python_starts(), 1U);

  std::string swapped = contents_of(scratch / "model/tokenizer.json");
  swapped.replace(swapped.find(R"("o": 21, "p": 22)"), 16, R"("o": 22, "p": 21)");
  scratch.write("model/tokenizer.json", swapped);
  EXPECT_NE(loss("--model model --data tokenized/text.txt"), expected);
  EXPECT_TRUE(is_refusal(run("--model model --data tokenized/text.bin"), {"text.bin", "another tokenizer"}));
}

TEST_F(DataFilesWithTransformers, WeightsTakeOnlyTheTokenizerThatMadeTheirData) {
  ASSERT_EQ(run("--model fresh/config.json --data tokenized/text.bin --out run").status, 0);
  EXPECT_EQ(loss("--model run --tokenizer tokenized --data tokenized/text.txt"),
            loss("--model run --data tokenized/text.bin"));
  std::string swapped = contents_of(scratch / "tokenized/tokenizer.json");
  swapped.replace(swapped.find(R"("o": 21, "p": 22)"), 16, R"("o": 22, "p": 21)");
  scratch.write("tokenized/tokenizer.json", swapped);
  EXPECT_TRUE(is_refusal(run("--model run --tokenizer tokenized --data tokenized/text.txt"),
                         {"the data that trained run", "another tokenizer"}));
}

TEST_F(DataFilesWithTransformers, FreshWeightsGrowToATokenizerAndTheExportCarriesIt) {
  write_config("fresh/config.json", R"("vocab_size": 16)");
  ASSERT_EQ(run("--model fresh/config.json --tokenizer tokenized --data tokenized/text.bin --export out").status, 0);
  EXPECT_EQ(json("out/config.json")["vocab_size"].integer(0, 99), 39);
  EXPECT_EQ(json("out/config.json")["eos_token_id"].integer(0, 99), 1);
  EXPECT_EQ(loss("--model out --tokenizer tokenized --data tokenized/text.txt"),
            loss("--model out --data tokenized/text.bin"));
}

}  // namespace
}  // namespace weft::testing
