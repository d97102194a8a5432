#include <gmock/gmock.h>

#include <utility>

#include "tests/support/errors.h"
#include "tests/support/scratch.h"
#include "weft/models/config_json.h"
#include "weft/models/export.h"
#include "weft/models/llama_json.h"
#include "weft/models/tensor_map.h"

namespace weft::testing {

using namespace detail;

namespace {

/// A folder for a small model, whose tensors a test may change before it writes them.
class HuggingFaceFolder : public ::testing::Test {
 protected:
  HuggingFaceFolder() {
    for (const TensorSpec& tensor : TensorMap(ModelConfig::parse(llama_config_json(config), ""), DType::f32).tensors)
      shapes[tensor.name] = tensor.shape;
  }

  /// Every element is 1, but for one in the middle of the head.
  ModelSource write_and_open(float head = 1) {
    scratch.write(kConfigFile, llama_config_json(config));
    std::vector<TensorSpec> tensors;
    tensors.reserve(shapes.size());
    for (const auto& [name, shape] : shapes) tensors.push_back({name, shape});
    SafetensorsWriter writer(scratch / kWeightsFile, tensors);
    for (const auto& [name, shape] : shapes) {
      std::vector<float> values(product(shape), 1);
      if (name == "lm_head.weight") values[values.size() / 2] = head;
      writer.write(name, whole_region(shape), reinterpret_cast<const std::byte*>(values.data()));
    }
    writer.commit();
    return open_model(scratch.path());
  }

  Scratch scratch;
  LlamaConfig config{.vocab_size = 20'000,
                     .hidden_size = 4,
                     .intermediate_size = 6,
                     .layers = 1,
                     .heads = 2,
                     .kv_heads = 1,
                     .head_dim = 2};
  std::map<std::string, Shape> shapes;
};

TEST_F(HuggingFaceFolder, ATiedModelLoadsWithEitherOrBothOfItsPair) {
  config.tie_embeddings = true;
  const std::vector<std::string> names = write_and_open().weights->names();
  EXPECT_THAT(names, ::testing::Contains("embed_tokens.weight"));
  EXPECT_THAT(names, ::testing::Not(::testing::Contains("lm_head.weight")));
  EXPECT_TRUE(fails_with({"differ", "tie_word_embeddings"}, [&] { write_and_open(/*head=*/2); }));

  const auto all = shapes;
  for (const char* absent : {"lm_head.weight", "model.embed_tokens.weight"}) {
    shapes = all;
    shapes.erase(absent);
    EXPECT_EQ(write_and_open().weights->names(), names);
  }
}

TEST_F(HuggingFaceFolder, AMissingMisshapenOrSurplusTensorIsNamed) {
  shapes["model.layers.0.self_attn.rotary_emb.inv_freq"] = {1};
  EXPECT_EQ(write_and_open().weights->names().size(), 12U);
  shapes["model.layers.0.mlp.up_proj.bias"] = {6};
  EXPECT_TRUE(fails_with({"model.layers.0.mlp.up_proj.bias", "no place"}, [&] { write_and_open(); }));
  shapes["model.norm.weight"] = {5};
  EXPECT_TRUE(fails_with({"model.norm.weight", "[5]", "[4]"}, [&] { write_and_open(); }));
  shapes.erase("model.norm.weight");
  EXPECT_TRUE(fails_with({"no tensor \"model.norm.weight\""}, [&] { write_and_open(); }));
}

TEST_F(HuggingFaceFolder, AnIndexCannotPointOutsideItsFolder) {
  write_and_open();
  remove_path(scratch / kWeightsFile);
  EXPECT_TRUE(fails_with({"neither model.safetensors", "config.json"}, [&] { open_model(scratch.path()); }));
  scratch.write(kWeightsIndexFile, R"({"weight_map": {"a": "../b.safetensors"}})");
  EXPECT_TRUE(fails_with({"../b.safetensors", "beside their index"}, [&] { open_model(scratch.path()); }));
}

TEST_F(HuggingFaceFolder, TheNamesOfWrappersAreDropped) {
  const std::vector<std::string> names = write_and_open().weights->names();
  for (auto& [name, shape] : std::exchange(shapes, {})) {
    std::string wrapped = "module._orig_mod." + name;
    if (const size_t at = wrapped.find("mlp."); at != std::string::npos) wrapped.insert(at, "_orig_mod.");
    shapes[wrapped] = shape;
  }
  EXPECT_EQ(write_and_open().weights->names(), names);
  shapes["lm_head.weight"] = {1};
  EXPECT_TRUE(fails_with({"both", "module._orig_mod.lm_head.weight"}, [&] { write_and_open(); }));
}

TEST_F(HuggingFaceFolder, ASingleFileBesideShardsIsNamedUnlessTheShardsAreGone) {
  scratch.write(kWeightsIndexFile, R"({"weight_map": {"a": "b.safetensors"}})");
  EXPECT_TRUE(write_and_open().weights);
  scratch.write("b.safetensors", "");
  EXPECT_TRUE(fails_with({"/model.safetensors lies beside the shards"}, [&] { write_and_open(); }));
}

TEST_F(HuggingFaceFolder, AnAdapterIsRefusedInASourceAndInAnExport) {
  scratch.write("adapter_config.json", "{}");
  EXPECT_TRUE(fails_with({"adapter_config.json"}, [&] { open_model(scratch.path()); }));
  EXPECT_TRUE(fails_with({"adapter_config.json"}, [&] { prepare_export_folder(scratch.path()); }));
  EXPECT_TRUE(fails_with({"adapter_config.json"}, [&] { write_and_open(); }));
}

TEST_F(HuggingFaceFolder, OnlyAFreshOrByteLevelModelReadsBytes) {
  EXPECT_FALSE(write_and_open().reads_bytes());
  EXPECT_TRUE(open_model(scratch / kConfigFile).reads_bytes());
  scratch.write(kConfigFile, with_config_flag(contents_of(scratch / kConfigFile), kReadsBytesKey, true));
  EXPECT_TRUE(open_model(scratch.path()).reads_bytes());
  scratch.write("tokenizer.json", "{}");
  EXPECT_FALSE(open_model(scratch.path()).reads_bytes());
}

}  // namespace
}  // namespace weft::testing
