#include <gmock/gmock.h>

#include "tests/support/errors.h"
#include "tests/support/scratch.h"
#include "weft/models/config_json.h"
#include "weft/models/hugging_face.h"
#include "weft/models/llama_json.h"

namespace weft::testing {

using namespace detail;

namespace {

using ::testing::DoubleNear;
using ::testing::ElementsAre;

/// A later key replaces an earlier one, so `settings` may override the shape.
std::string config_text(const std::string& family, const std::string& settings = "") {
  return fmt::format(R"({{"model_type": "{}", "vocab_size": 10, "hidden_size": 512, "intermediate_size": 6,)"
                     "\n"
                     R"("num_hidden_layers": 3, "num_attention_heads": 64{}{}}})",
                     family, settings.empty() ? "" : ", ", settings);
}

/// Also checks that what weft writes reads back the same.
LlamaConfig config_of(const std::string& family, const std::string& settings = "") {
  const std::string text = config_text(family, settings);
  const std::string written = ModelConfig::parse(text, "config.json").to_json(DType::f32, text);
  const LlamaConfig config = parse_llama_config(JsonField::parse(text, "config.json"));
  EXPECT_EQ(parse_llama_config(JsonField::parse(written, "written")), config);
  return config;
}

TEST(LlamaConfig, AbsentKeysMeanWhatTheyDoInEachFamily) {
  const LlamaConfig llama = config_of("llama"), mistral = config_of("mistral");
  const LlamaConfig qwen2 = config_of("qwen2"), qwen3 = config_of("qwen3");
  EXPECT_THAT((std::vector{llama.kv_heads, mistral.kv_heads, qwen2.kv_heads, qwen3.kv_heads}),
              ElementsAre(64, 8, 32, 32));
  EXPECT_THAT((std::vector{llama.head_dim, qwen3.head_dim}), ElementsAre(8, 128));
  EXPECT_THAT((std::vector{llama.window(0), mistral.window(0), qwen2.window(0)}), ElementsAre(0, 4096, 0));
  EXPECT_TRUE(qwen2.qkv_bias && !qwen2.output_bias && !qwen2.qk_norm);
  EXPECT_TRUE(qwen3.qk_norm && !qwen3.qkv_bias);
  EXPECT_EQ(config_of("qwen2", R"("num_key_value_heads": null)").kv_heads, 64);
}

TEST(LlamaConfig, WindowsFollowTheFamilysKeys) {
  EXPECT_EQ(config_of("mistral", R"("sliding_window": null)").window(1), 0);
  EXPECT_EQ(config_of("qwen2", R"("sliding_window": 5, "max_window_layers": 0)").window(1), 0);
  const std::string sliding = R"("use_sliding_window": true, "sliding_window": 5, )";
  EXPECT_THAT(config_of("qwen2", sliding + R"("max_window_layers": 1)").windows, ElementsAre(0, 5, 5));
  EXPECT_THAT(
      config_of("qwen3", sliding + R"("layer_types": ["sliding_attention", "full_attention", "full_attention"])")
          .windows,
      ElementsAre(5, 0, 0));
}

TEST(LlamaConfig, OldAndNewRopeKeysAgree) {
  const LlamaConfig old = config_of("llama", R"("rope_theta": 16, "rope_scaling": {"type": "linear", "factor": 2})");
  EXPECT_EQ(old, config_of("llama", R"("rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 16})"));
  EXPECT_THAT(old.rope().frequencies(), ElementsAre(0.5, 0.25, 0.125, 0.0625));
}

TEST(LlamaConfig, Llama3ScalingKeepsHighFrequenciesAndDividesLowOnes) {
  const LlamaConfig config = config_of("llama", R"("rope_scaling": {"rope_type": "llama3", "factor": 8,
      "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 128})");
  // 0.1 makes 2.0372 turns in 128 positions, which is 0.34573 of the way from 1 to 4.
  EXPECT_THAT(config.rope().frequencies(), ElementsAre(1, DoubleNear(0.1 * (0.34573 + 0.65427 / 8), 1e-6),
                                                       DoubleNear(0.01 / 8, 1e-12), DoubleNear(0.001 / 8, 1e-12)));
}

// The expected values are those of transformers' ROPE_INIT_FUNCTIONS["yarn"].
TEST(LlamaConfig, YarnFollowsEachOfItsKeysInBothSpellings) {
  for (const auto& [keys, frequencies, magnitude] : std::vector<std::tuple<std::string, std::vector<double>, double>>{
           {R"("factor": 4, "beta_fast": null)", {1, 0.075, 0.005, 0.00025}, 1.1386294},
           {R"("factor": 4, "truncate": false, "beta_fast": 8, "beta_slow": 2)", {1, 0.1, 0.0025, 0.00025}, 1.1386294},
           {R"("factor": 4, "mscale": 2, "mscale_all_dim": 0.5)", {1, 0.075, 0.005, 0.00025}, 1.1944649},
           {R"("factor": 4, "attention_factor": 1.5)", {1, 0.075, 0.005, 0.00025}, 1.5},
           {R"("factor": null)", {1, 0.0708333, 0.0041667, 0.000125}, 1.2079442}}) {
    const auto spelled = [&keys = keys](const char* start) {
      return config_of("llama", fmt::format(R"("max_position_embeddings": 8192, {}: "yarn", {}, )"
                                            R"("original_max_position_embeddings": 1024}})",
                                            start, keys));
    };
    const LlamaConfig config = spelled(R"("rope_scaling": {"type")");
    EXPECT_EQ(config, spelled(R"("rope_parameters": {"rope_type")"));
    EXPECT_THAT(config.rope().frequencies(), ::testing::Pointwise(DoubleNear(1e-7), frequencies)) << keys;
    EXPECT_NEAR(config.rope().magnitude(), magnitude, 1e-7) << keys;
  }
}

TEST(LlamaConfig, WhatWouldChangeTheResultIsRefusedByName) {
  for (const auto& [setting, name] : std::vector<std::pair<std::string, std::string>>{
           {R"("model_type": "gemma")", R"("model_type" is "gemma")"},
           {R"("hidden_act": "gelu")", "hidden_act"},
           {R"("attention_dropout": 0.1)", "attention_dropout"},
           {R"("quantization_config": {"bits": 4})", "quantization_config"},
           {R"("partial_rotary_factor": 0.5)", "partial_rotary_factor"},
           {R"("rope_scaling": {"type": "dynamic", "factor": 4})", R"("rope_scaling.type" is "dynamic")"},
           {R"("rope_parameters": {"rope_type": "linear"})", R"("rope_parameters.factor" is missing)"},
           {R"("num_key_value_heads": 7)", "num_key_value_heads"},
           {R"("head_dim": 7)", "head_dim"},
           {R"("hidden_size": "512")", "hidden_size"},
           {R"("num_hidden_layers": 1000000000000)", "num_hidden_layers"}}) {
    EXPECT_TRUE(fails_with({"config.json", name}, [text = setting] { config_of("llama", text); }));
  }
}

TEST(LlamaConfig, WhatIsWrittenSuitsOldAndNewReleasesOfTransformers) {
  const std::string settings = R"("pad_token_id": -1, "rope_parameters": {"rope_type": "linear", "factor": 2})";
  const std::string text = config_text("llama", settings);
  const JsonField written = JsonField::parse(ModelConfig::parse(text, "").to_json(DType::f32, text), "written");
  EXPECT_EQ(written["pad_token_id"].integer(-9, 9), -1);
  EXPECT_EQ(written["rope_scaling"].members().size(), 2U);
  EXPECT_EQ(written["rope_scaling"]["type"].string(), "linear");

  const std::string odd = R"("num_attention_heads": 24, "head_dim": 16)";
  EXPECT_TRUE(ModelConfig::parse(config_text("llama", odd), "").export_problem);
  EXPECT_FALSE(ModelConfig::parse(config_text("mistral", odd), "").export_problem);
}

TEST(LlamaConfig, AFileMayHaveAByteOrderMarkAndWindowsLineEnds) {
  const Scratch scratch;
  std::string text = config_text("llama");
  text.insert(text.find('\n'), "\r");
  EXPECT_EQ(open_llama(scratch.write("a.json", "\xEF\xBB\xBF" + text + "\r\n")).config, config_of("llama"));
}

TEST(LlamaConfig, PresetsHaveTheirPublishedSizesAndIds) {
  for (const auto& [name, eos] : {std::pair{"llama3-8b", 128001}, {"qwen2.5-1.5b", 151643}})
    EXPECT_EQ(JsonField::parse(open_llama(name).files.at(kConfigFile), name)["eos_token_id"].integer(0, 1 << 20), eos);
  EXPECT_EQ(open_llama("llama3-8b").config.parameter_count(), 8'030'261'248);
  EXPECT_EQ(open_llama("llama3-70b").config.parameter_count(), 70'553'706'496);
  EXPECT_EQ(open_llama("llama3-405b").config.parameter_count(), 405'853'388'800);
  EXPECT_EQ(open_llama("qwen2.5-0.5b").config.parameter_count(), 494'032'768);
  EXPECT_TRUE(fails_with({"\"org/name\"", "tiny, small", "hf download"}, [] { open_llama("org/name"); }));
}

}  // namespace
}  // namespace weft::testing
