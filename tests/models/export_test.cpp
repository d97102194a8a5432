#include "weft/models/export.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include <filesystem>

#include "tests/support/scratch.h"
#include "weft/models/config_json.h"
#include "weft/train/io/json.h"

namespace weft::testing {

using namespace detail;

namespace {

using ::testing::UnorderedElementsAre;

TEST(Export, ShardedAndSingleFilesHoldTheSameWeightsAndReplaceEachOther) {
  const Scratch scratch;
  const LlamaSource source = open_llama("tests/fixtures/llama");
  const auto export_and_list = [&](const ExportOptions& options) {
    export_llama(source.config, *source.weights, scratch.path(), options);
    const LlamaSource exported = open_llama(scratch.path());
    EXPECT_EQ(exported.config, source.config);
    // Tensors this small are hashed whole.
    EXPECT_EQ(exported.weights->fingerprint(exported.weights->names()),
              source.weights->fingerprint(source.weights->names()));
    return list_folder(scratch.path());
  };
  EXPECT_THAT(export_and_list({.dtype = DType::f32, .files = {{"tokenizer.json", "{}"}}}),
              UnorderedElementsAre("config.json", "model.safetensors", "tokenizer.json"));
  EXPECT_THAT(export_and_list({.dtype = DType::f32, .shard_bytes = 50'000}),
              UnorderedElementsAre("config.json", "model.safetensors.index.json", "model-00001-of-00002.safetensors",
                                   "model-00002-of-00002.safetensors"));
  EXPECT_THAT(export_and_list({.dtype = DType::f32}), UnorderedElementsAre("config.json", "model.safetensors"));
}

TEST(Export, DeletesOnlyFilesThatItWrote) {
  const Scratch scratch;
  const LlamaSource source = open_llama("tests/fixtures/llama");
  export_llama(source.config, *source.weights, scratch.path(), {.files = {{"vocab.json", "{}"}, {"merges.txt", "a"}}});
  for (const char* name : {"tokenizer.json", "merges.txt", "model-best.safetensors"}) scratch.write(name, "mine");
  export_llama(source.config, *source.weights, scratch.path());
  EXPECT_THAT(list_folder(scratch.path()), UnorderedElementsAre("config.json", "model.safetensors", "tokenizer.json",
                                                                "merges.txt", "model-best.safetensors"));
}

TEST(Export, CarriesEverythingOfItsSourceButTheWeights) {
  const Scratch from, to;
  std::filesystem::copy("tests/fixtures/llama", from.path());
  for (const char* folder : {"additional_chat_templates", "onnx", ".git"}) make_folder(from / folder);
  for (const char* name : {"modeling_x.py", "LICENSE", "README.md", "additional_chat_templates/tools.jinja", "huge",
                           "pytorch_model.bin", "onnx/a.onnx", "onnx/config.json", ".git/HEAD", "train.txt"}) {
    from.write(name, name);
  }
  ASSERT_EQ(truncate((from / "huge").c_str(), 1 << 30), 0);
  to.write("README.md", "mine");

  const ModelSource source = open_model(from.path(), {from / "train.txt"});
  EXPECT_THAT(source.left_out, UnorderedElementsAre("huge"));
  export_model(source.config, *source.weights, to.path(), {.files = source.files});
  EXPECT_THAT(list_folder(to.path()),
              UnorderedElementsAre("config.json", "generation_config.json", "expected.json", "model.safetensors",
                                   "modeling_x.py", "LICENSE", "README.md", "additional_chat_templates"));
  EXPECT_EQ(contents_of(to / "additional_chat_templates/tools.jinja"), "additional_chat_templates/tools.jinja");
  EXPECT_EQ(contents_of(to / "README.md"), "mine");

  export_model(source.config, *source.weights, to.path());
  EXPECT_FALSE(is_file(to / "additional_chat_templates/tools.jinja"));
}

TEST(Export, AModelTrainedOnBytesGetsATokenizerOfBytes) {
  const Scratch scratch;
  const LlamaSource source = open_llama("tests/fixtures/llama");
  export_llama(source.config, *source.weights, scratch.path(),
               {.files = {{kConfigFile, with_config_flag("{}", kReadsBytesKey, true)}}});
  const JsonField vocabulary = JsonField::parse(contents_of(scratch / "tokenizer.json"), "")["model"]["vocab"];
  EXPECT_EQ(vocabulary.members().size(), 256U);
  // These are GPT-2's names for the bytes.
  for (const auto& [token, byte] : std::map<std::string, int>{{"Ċ", '\n'}, {"Ġ", ' '}, {"\"", '"'}, {"Ń", 173}})
    EXPECT_EQ(vocabulary[token].integer(0, 255), byte);
  EXPECT_TRUE(open_model(scratch.path()).reads_bytes());
}

}  // namespace
}  // namespace weft::testing
