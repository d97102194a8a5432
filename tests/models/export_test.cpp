#include "weft/models/export.h"

#include <gmock/gmock.h>

#include "tests/support/scratch.h"

namespace weft::testing {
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

}  // namespace
}  // namespace weft::testing
