#include <gmock/gmock.h>

#include <filesystem>

#include "tests/support/errors.h"
#include "tests/support/scratch.h"
#include "weft/launch/launch.h"
#include "weft/models/export.h"
#include "weft/models/gemma3.h"
#include "weft/models/parallelize.h"
#include "weft/models/sparse_llama.h"
#include "weft/nn/materialize.h"
#include "weft/train/checkpoint/state.h"
#include "weft/train/trainer.h"

namespace weft::testing {

using namespace detail;

namespace {

ModelConfig config_with(const std::string& type, const std::string& settings = "") {
  const std::string text = fmt::format(R"({{"model_type": "{}"{}{}}})", type, settings.empty() ? "" : ", ", settings);
  ModelConfig config = ModelConfig::parse(text, "config.json");
  EXPECT_TRUE(ModelConfig::parse(config.to_json(DType::f32, text), "written") == config);
  return config;
}

const std::string kSparseShape =
    R"("vocab_size": 9, "hidden_size": 32, "intermediate_size": 6, "num_hidden_layers": 6, "num_attention_heads": 8, )";

SparseLlamaConfig sparse_with(const std::string& type, const std::string& settings) {
  return dynamic_cast<const SparseLlama&>(*config_with(type, kSparseShape + settings).build()).config;
}

Gemma3Config gemma_with(const std::string& settings) {
  return dynamic_cast<const Gemma3&>(*config_with("gemma3_text", settings).build()).config;
}

TEST(Families, PresetsHaveTheirPublishedSizes) {
  EXPECT_EQ(open_model("gpt2").config.parameter_count(), 124'439'808);
  EXPECT_EQ(open_model("gemma3-270m").config.parameter_count(), 268'098'176);
  EXPECT_EQ(open_model("gemma3-1b").config.parameter_count(), 999'885'952);
  EXPECT_EQ(open_model("gpt2").config.flops_per_token(1024), 6.0 * (12 * 768 * (12 * 768 + 1024) + 768 * 50257));

  const ModelConfig sparse = open_model("qwen3-30b-a3b").config;
  EXPECT_EQ(sparse.parameter_count(), 30'532'122'624);
  EXPECT_EQ(sparse.active_parameter_count(), 3'353'032'704);
  EXPECT_EQ(sparse.flops_per_token(64),
            6.0 * (48.0 * (2048 * (2 * 4096 + 2 * 512 + 128 + 8 * 3 * 768) + 64 * 4096) + 2048.0 * 151936));
}

TEST(Families, WhatIsNotImplementedIsRefusedByName) {
  for (const auto& [type, setting, name] : std::vector<std::array<std::string, 3>>{
           {"gpt2", R"("add_cross_attention": true)", "add_cross_attention"},
           {"gpt2", R"("activation_function": "relu")", "activation_function"},
           {"gpt2", R"("n_head": 7)", "n_head"},
           {"gpt2", R"("quantization_config": {})", "quantization_config"},
           {"mixtral", kSparseShape + R"("num_experts": 1)", "num_experts_per_tok"},
           {"mixtral", kSparseShape + R"("num_experts": 4, "num_local_experts": 5)", "num_local_experts"},
           {"qwen3_moe", kSparseShape + R"("decoder_sparse_step": 0)", "decoder_sparse_step"},
           {"qwen3_moe", kSparseShape + R"("router_aux_loss_coef": -1)", "router_aux_loss_coef"},
           {"gemma3", R"("text_config": {})", "language_model.save_pretrained"},
           {"gemma3_text", R"("final_logit_softcapping": 30)", "final_logit_softcapping"},
           {"gemma3_text", R"("attn_logit_softcapping": 50)", "attn_logit_softcapping"},
           {"gemma3_text", R"("use_bidirectional_attention": true)", "use_bidirectional_attention"},
           {"gemma3_text", R"("hidden_activation": "silu")", "hidden_activation"},
           {"gemma3_text", R"("attention_dropout": 0.1)", "attention_dropout"},
           {"gemma3_text", R"("sliding_window": null)", "sliding_window"},
           {"gemma3_text", R"("rope_scaling": {"rope_type": "dynamic", "factor": 4})", "rope_scaling.rope_type"},
           {"gemma3_text", R"("rope_parameters": {"rope_theta": 5})", "rope_parameters"}}) {
    EXPECT_TRUE(fails_with({"config.json", name}, [family = type, text = setting] { config_with(family, text); }));
  }
  EXPECT_TRUE(fails_with({"\"gpt2\"", "open_model"}, [] { open_llama("gpt2"); }));
}

TEST(Gpt2Config, EitherNameOfASizeServesAndDropoutIsNoticed) {
  EXPECT_TRUE(config_with("gpt2", R"("n_embd": 24, "n_positions": 9)") ==
              config_with("gpt2", R"("n_embd": 48, "hidden_size": 24, "max_position_embeddings": 9, "n_inner": 96)"));
  EXPECT_FALSE(config_with("gpt2") == config_with("gpt2", R"("activation_function": "gelu")"));
  EXPECT_THAT(config_with("gpt2").training_notice.value_or(""), ::testing::HasSubstr("resid_pdrop 0.1"));
  EXPECT_FALSE(config_with("gpt2", R"("embd_pdrop": 0, "attn_pdrop": 0, "resid_pdrop": 0)").training_notice);
}

TEST(Gemma3Config, OldAndNewSpellingsAgree) {
  const std::string shape = R"("num_hidden_layers": 3, "sliding_window": 5, )";
  const std::string old = shape + R"("sliding_window_pattern": 2, "rope_theta": 300, "rope_local_base_freq": 20,
      "rope_scaling": {"rope_type": "linear", "factor": 8})";
  const std::string recent = shape + R"("layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
      "rope_parameters": {"full_attention": {"rope_type": "linear", "factor": 8, "rope_theta": 300},
                          "sliding_attention": {"rope_type": "default", "rope_theta": 20}})";
  EXPECT_TRUE(config_with("gemma3_text", old) == config_with("gemma3_text", recent));
  const Gemma3Config config = gemma_with(old);
  EXPECT_THAT(config.decoder.windows, ::testing::ElementsAre(5, 0, 5));
  EXPECT_EQ(config.decoder.rope_theta, 300);
  EXPECT_EQ(config.decoder.rope_scaling.factor, 8);
  EXPECT_EQ(config.local_rope_theta, 20);
  EXPECT_EQ(config.local_rope_scaling, RopeScaling{});
  EXPECT_THAT(gemma_with(R"("num_hidden_layers": 7)").decoder.windows,
              ::testing::ElementsAre(4096, 4096, 4096, 4096, 4096, 0, 4096));
}

TEST(SparseLlamaConfig, IsReadAsTransformersReadsIt) {
  const SparseLlamaConfig qwen = sparse_with("qwen3_moe", R"("decoder_sparse_step": 2, "mlp_only_layers": [3, 40],
      "num_local_experts": 9, "use_sliding_window": true, "sliding_window": 4, "max_window_layers": 5)");
  EXPECT_THAT(qwen.dense_layers, ::testing::ElementsAre(0, 2, 3, 4));
  EXPECT_THAT(qwen.decoder.windows, ::testing::ElementsAre(4, 4, 4, 4, 4, 4));
  EXPECT_EQ(std::tuple(qwen.experts, qwen.top_k, qwen.expert_width, qwen.normalize, qwen.balance_weight),
            std::tuple(9, 8, 768, false, 0.001F));

  const SparseLlamaConfig mixtral = sparse_with("mixtral", R"("num_experts": 5, "router_aux_loss_coef": 0.5)");
  EXPECT_EQ(std::tuple(mixtral.experts, mixtral.top_k, mixtral.expert_width, mixtral.normalize, mixtral.balance_weight),
            std::tuple(5, 2, 6, true, 0.5F));
  EXPECT_EQ(std::tuple(mixtral.decoder.rope_theta, mixtral.decoder.norm_epsilon, mixtral.decoder.window(0)),
            std::tuple(1e6, 1e-5F, 0));
  EXPECT_THAT(config_with("mixtral", kSparseShape + R"("router_jitter_noise": 0.01)").training_notice.value_or(""),
              ::testing::HasSubstr("router_jitter_noise"));
  EXPECT_EQ(config_with("qwen3_moe", kSparseShape + R"("decoder_sparse_step": 7)").experts, 0);
}

/// Every tensor in a folder's model.safetensors, by its name there.
std::map<std::string, std::pair<Shape, std::vector<float>>> stored_tensors(const std::string& folder) {
  const SafetensorsFile file(folder + "/" + kWeightsFile);
  TensorStore store;
  std::map<std::string, std::pair<Shape, std::vector<float>>> tensors;
  for (const auto& [name, entry] : file.entries) {
    store.add(file, name);
    std::vector<float> values(product(entry.shape));
    store.read(name, whole_region(entry.shape), reinterpret_cast<std::byte*>(values.data()), DType::f32);
    tensors[name] = {entry.shape, std::move(values)};
  }
  return tensors;
}

/// Loads a model on a mesh, and returns the tensors of its export from there.
auto through_mesh(const std::string& folder, const MeshShape& shape) {
  const Scratch scratch;
  const ModelSource source = open_model(folder);
  launch(shape, {.device = DeviceKind::cpu}, [&](const DeviceMesh& mesh) {
    const std::unique_ptr<LanguageModel> model = source.config.build();
    parallelize_model(*model, mesh);
    materialize(*model, mesh, {.initialize = false});
    load_state(*source.weights, model->state_dict());
    export_model(source.config, model->state_dict(), scratch.path(), {.dtype = DType::f32});
  });
  return stored_tensors(scratch.path());
}

TEST(Gpt2Weights, FusedAndTransposedTensorsComeBackAsTheyWereFromAnyShards) {
  EXPECT_TRUE(through_mesh("tests/fixtures/gpt2", {{"dp", 2}, {"tp", 3}}) == stored_tensors("tests/fixtures/gpt2"));
}

TEST(ExpertWeights, BothLayoutsAreReadAndEachExpertIsWrittenByItself) {
  const MeshShape mesh{{"dp", 2}, {"ep", 2}, {"tp", 2}};
  EXPECT_TRUE(through_mesh("tests/fixtures/qwen3_moe", mesh) == stored_tensors("tests/fixtures/qwen3_moe"));

  const auto exported = through_mesh("tests/fixtures/mixtral", mesh), fused = stored_tensors("tests/fixtures/mixtral");
  std::vector<float> gate_up, down;
  for (int expert = 0; expert < 4; ++expert) {
    for (const int matrix : {1, 3, 2}) {
      const std::string name = fmt::format("model.layers.1.block_sparse_moe.experts.{}.w{}.weight", expert, matrix);
      std::ranges::copy(exported.at(name).second, std::back_inserter(matrix == 2 ? down : gate_up));
    }
  }
  EXPECT_TRUE(gate_up == fused.at("model.layers.1.mlp.experts.gate_up_proj").second);
  EXPECT_TRUE(down == fused.at("model.layers.1.mlp.experts.down_proj").second);
}

TEST(ExpertWeights, LargeOnesPassThroughASmallBufferInOrder) {
  const Region stack{{1, 3}, {2, 7}, {0, 4}};
  int64_t next = 0;
  for (const Region& part : split_region(stack, 8)) {
    EXPECT_LE(product(shape_of(part)), 8);
    EXPECT_EQ(span_within(part, stack), (Range{next, next + product(shape_of(part))}));
    next += product(shape_of(part));
  }
  EXPECT_EQ(next, 40);
}

TEST(Gpt2Weights, OldFilesWithNoPrefixAndWithMasksLoad) {
  const Scratch old, exported;
  std::filesystem::copy("tests/fixtures/gpt2/config.json", old.path());
  const auto original = stored_tensors("tests/fixtures/gpt2");
  std::map<std::string, std::pair<Shape, std::vector<float>>> tensors{{"h.0.attn.bias", {{1, 1, 2, 2}, {1, 0, 1, 1}}},
                                                                      {"h.1.attn.masked_bias", {{}, {-1e4F}}}};
  for (const auto& [name, tensor] : original) tensors[name.substr(name.find('.') + 1)] = tensor;
  std::vector<TensorSpec> specs;
  specs.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors) specs.push_back({name, tensor.first});
  SafetensorsWriter writer(old / kWeightsFile, specs);
  for (const auto& [name, tensor] : tensors)
    writer.write(name, whole_region(tensor.first), reinterpret_cast<const std::byte*>(tensor.second.data()));
  writer.commit();

  const ModelSource source = open_model(old.path());
  export_model(source.config, *source.weights, exported.path(), {.dtype = DType::f32});
  EXPECT_TRUE(stored_tensors(exported.path()) == original);
}

/// A step on six documents, which are packed into rows of 12 tokens or have a row each.
StepResult step_on_documents(const std::string& family, const MeshShape& shape, bool packed) {
  constexpr int64_t kSeq = 12;
  std::vector<int32_t> tokens, targets, positions;
  const auto pad_row = [&] {
    const size_t size = round_up<size_t>(tokens.size(), kSeq);
    tokens.resize(size, 0);
    targets.resize(size, -1);
    positions.resize(size, 0);
  };
  int32_t token = 1;
  for (const int32_t length : {3, 9, 1, 7, 2, 11}) {
    if (!packed || std::ssize(tokens) % kSeq + length > kSeq) pad_row();
    for (int32_t position = 0; position < length; ++position) {
      tokens.push_back(token);
      targets.push_back(token = (token * 7 + 3) % 67);
      positions.push_back(position);
    }
  }
  pad_row();

  const ModelSource source = open_model("tests/fixtures/" + family);
  StepResult result;
  launch(shape, {.device = DeviceKind::cpu}, [&](const DeviceMesh& mesh) {
    const std::unique_ptr<LanguageModel> model = source.config.build();
    parallelize_model(*model, mesh, {.recompute = packed ? Recompute::block : Recompute::none});
    Trainer trainer(*model, mesh, AdamW{}, [&](const Batch& batch) { return model->loss(batch); });
    load_state(*source.weights, model->state_dict());
    std::vector<HostSamples> tensors{{"tokens", {kSeq}, tokens}, {"targets", {kSeq}, targets}};
    // A balancing loss counts every token of a document, so a sparse model must be told where the padding begins.
    if (packed || family == "qwen3_moe") tensors.push_back({"positions", {kSeq}, positions});
    const StepResult mine = trainer.step(global_batch(data_mesh(mesh), tensors));
    if (mesh.rank() == 0) result = mine;
  });
  return result;
}

TEST(Families, PackedDocumentsGiveWhatTheyGiveOneAtATime) {
  for (const char* family : {"mistral", "gpt2", "gemma3", "qwen3_moe"}) {
    const StepResult alone = step_on_documents(family, {{"dp", 1}}, /*packed=*/false);
    for (const MeshShape& mesh : {MeshShape{{"dp", 2}, {"tp", 2}}, MeshShape{{"pp", 2}, {"dp", 1}}}) {
      SCOPED_TRACE(fmt::format("{} on {}", family, to_string(mesh)));
      const StepResult packed = step_on_documents(family, mesh, /*packed=*/true);
      EXPECT_NEAR(packed.loss / alone.loss, 1, 1e-5);
      EXPECT_NEAR(packed.grad_norm / alone.grad_norm, 1, 1e-5);
    }
  }
}

}  // namespace
}  // namespace weft::testing
