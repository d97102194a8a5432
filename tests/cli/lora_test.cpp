#include <filesystem>

#include "tests/cli/runs.h"

// Runs with adapters or frozen weights. Their agreement with PEFT is in parity_test.cpp.

namespace weft::testing {
namespace {

using detail::JsonField;

/// The scratch folder has a copy of the Llama fixture as base, its adapter as peft, and tokens.bin.
class Adapters : public Runs {
 protected:
  Adapters() {
    copy_fixture("llama", "base");
    copy_fixture("llama-lora", "peft");
    copy_fixture("tokens.bin", "tokens.bin");
  }

  void copy_fixture(const std::string& name, const std::string& to) const {
    std::filesystem::copy("tests/fixtures/" + name, scratch / to, std::filesystem::copy_options::recursive);
  }

  Outcome tune(const std::string& options) const {
    return weft(
        "train --model base --data tokens.bin --seq 16 --batch 4 --lr 0.01 --schedule constant --warmup 0 "
        "--device cpu --threads 1 " +
        options);
  }

  static TensorStore store_of(const std::string& path) {
    const SafetensorsFile file(path);
    TensorStore store;
    for (const auto& [name, entry] : file.entries) store.add(file, name);
    return store;
  }

  std::vector<float> values_in(const std::string& file, const std::string& name) const {
    const TensorStore store = store_of(scratch / file);
    std::vector<float> values(product(store.shape(name)));
    store.read(name, detail::whole_region(store.shape(name)), std::as_writable_bytes(std::span(values)).data(),
               DType::f32);
    return values;
  }

  JsonField json_in(const std::string& file) const { return JsonField::parse(contents_of(scratch / file), file); }
};

TEST_F(Adapters, APlanNeedsNoWeightsAndTakesPeftsWordForAllLayers) {
  EXPECT_TRUE(ok(weft("plan --model base/config.json --adapter peft --device cpu")));
  const std::string plan = "plan --model base --device cpu --lora 2";
  const Outcome named = weft(plan + " --lora-targets all-linear");
  EXPECT_TRUE(ok(named));
  EXPECT_EQ(named.out, weft(plan).out);
}

TEST_F(Adapters, CheckpointsHoldOnlyThemAndResumeOnAnotherMesh) {
  ASSERT_TRUE(ok(tune("--lora 2 --steps 4 --out whole")));
  ASSERT_TRUE(ok(tune("--lora 2 --steps 2 --out run --mesh tp=2")));
  for (const std::string& name : open_checkpoint(scratch / "run").tensors().names())
    EXPECT_FALSE(name.ends_with(".weight")) << name;
  ASSERT_TRUE(ok(weft("train --out run --steps 4 --mesh dp=3 --export live")));
  for (const char* key : {"loss", "grad_norm"})
    EXPECT_THAT(logged("run", key), ::testing::Pointwise(::testing::DoubleNear(1e-4), logged("whole", key)));

  // Exporting an adapter needs no base.
  std::filesystem::rename(scratch / "base", scratch / "moved");
  ASSERT_TRUE(ok(weft("export run later")));
  EXPECT_EQ(contents_of(scratch / "later/adapter_model.safetensors"),
            contents_of(scratch / "live/adapter_model.safetensors"));
  EXPECT_EQ(json_in("later/adapter_config.json")["lora_alpha"].integer(0, 99), 4);
  EXPECT_EQ(json_in("later/adapter_config.json")["target_modules"].elements().size(), 7U);

  EXPECT_TRUE(is_refusal(weft("train --out run --steps 5"), {"base model", "is gone", "--model"}));
  EXPECT_TRUE(is_refusal(weft("train --out run --steps 5 --model moved --lora 3"), {"rank 2", "rank 3"}));
  EXPECT_TRUE(ok(weft("train --out run --steps 5 --model moved")));
}

TEST_F(Adapters, AChangedBaseIsRefused) {
  ASSERT_TRUE(ok(tune("--lora 2 --steps 1 --out run")));
  ASSERT_TRUE(ok(tune("--steps 1 --export other")));
  std::filesystem::copy(scratch / "other/model.safetensors", scratch / "base",
                        std::filesystem::copy_options::overwrite_existing);
  EXPECT_TRUE(is_refusal(weft("train --out run --steps 2"), {"base model", "other weights"}));
  EXPECT_TRUE(is_refusal(tune("--lora 2 --steps 2 --out run"), {"other weights"}));
  EXPECT_TRUE(is_refusal(weft("export run merged --merge"), {"base model", "other weights"}));
}

TEST_F(Adapters, AMergeAfterTrainingInBf16KeepsThePrecisionOfAnF32Base) {
  ASSERT_TRUE(
      ok(tune("--lora 2 --lora-targets up_proj --dtype bf16 --mesh dp=2 --steps 2 --out run --merge --export live")));
  ASSERT_TRUE(ok(weft("export run later --merge")));
  ASSERT_TRUE(ok(weft("export run adapter")));
  EXPECT_EQ(contents_of(scratch / "later/model.safetensors"), contents_of(scratch / "live/model.safetensors"));
  const std::string other = "model.layers.0.mlp.down_proj.weight", adapted = "model.layers.1.mlp.up_proj";
  EXPECT_EQ(values_in("live/model.safetensors", other), values_in("base/model.safetensors", other));

  const auto matrix = [&](const char* name) {
    return values_in("adapter/adapter_model.safetensors", fmt::format("base_model.model.{}.{}.weight", adapted, name));
  };
  const std::vector<float> a = matrix("lora_A"), b = matrix("lora_B");
  std::vector<float> expected = values_in("base/model.safetensors", adapted + ".weight");
  const size_t in = a.size() / 2;
  for (size_t i = 0; i < expected.size(); ++i)
    expected[i] += 2 * (b[i / in * 2] * a[i % in] + b[i / in * 2 + 1] * a[in + i % in]);
  EXPECT_NE(b[0], 0);
  EXPECT_THAT(values_in("live/model.safetensors", adapted + ".weight"),
              ::testing::Pointwise(::testing::FloatNear(1e-6F), expected));
}

TEST_F(Adapters, ARunCanStartFromAnotherThatHasThemOnFreshWeights) {
  ASSERT_TRUE(ok(train("--lora 2 --lora-targets 'mlp.*' lm_head --steps 2 --out run --validation text.txt")));
  ASSERT_TRUE(ok(weft("train --model run --data text.txt --seq 16 --steps 0 --metrics again.jsonl --device cpu")));
  EXPECT_NEAR(metric(scratch / "again.jsonl", "validation_loss").at(0), logged("run", "validation_loss").at(0), 1e-5);
}

TEST_F(Adapters, SomeLayersAreExportedByTheirFullNames) {
  ASSERT_TRUE(ok(tune("--lora 2 --lora-targets model.layers.1.self_attn.q_proj --steps 0 --export adapter")));
  EXPECT_EQ(json_in("adapter/adapter_config.json")["target_modules"].elements().at(0).string(),
            "model.layers.1.self_attn.q_proj");
}

TEST_F(Adapters, AnExportHasTheChatTemplateAndReplacesOnlyItsOwn) {
  const std::string command = "--lora 2 --steps 0 --export adapter", exported = scratch / "adapter/chat_template.jinja";
  scratch.write("base/chat_template.jinja", "first");
  ASSERT_TRUE(ok(tune(command)));
  EXPECT_EQ(contents_of(exported), "first");
  EXPECT_FALSE(is_file(scratch / "adapter/config.json"));
  scratch.write("adapter/chat_template.jinja", "edited");
  EXPECT_TRUE(is_refusal(tune(command), {"chat_template.jinja", "--overwrite"}));
  scratch.write("adapter/chat_template.jinja", "first");
  remove_path(scratch / "base/chat_template.jinja");
  ASSERT_TRUE(ok(tune(command)));
  EXPECT_FALSE(is_file(exported));
}

TEST_F(Adapters, FrozenWeightsStayOutOfCheckpointsAndAreExportedFromTheBase) {
  ASSERT_TRUE(ok(tune("--freeze embed_tokens 'layers.0' --dtype bf16 --steps 1 --out run")));
  ASSERT_TRUE(ok(weft("train --out run --steps 2 --mesh pp=2")));
  const TensorStore saved = open_checkpoint(scratch / "run").tensors();
  EXPECT_FALSE(saved.contains("layers.0.mlp.up_proj.weight"));
  EXPECT_TRUE(saved.contains("layers.1.mlp.up_proj.weight"));
  ASSERT_TRUE(ok(weft("export run model --dtype f32")));
  const auto is_unchanged = [&](const std::string& name) {
    return values_in("model/model.safetensors", name) == values_in("base/model.safetensors", name);
  };
  EXPECT_TRUE(is_unchanged("model.embed_tokens.weight"));
  EXPECT_FALSE(is_unchanged("model.layers.1.mlp.up_proj.weight"));
  EXPECT_TRUE(is_refusal(weft("train --out run --steps 3 --unset freeze"), {"another --freeze", "--model"}));
}

TEST_F(Adapters, WhatPeftWouldComputeDifferentlyIsRefusedByName) {
  const std::string original = contents_of(scratch / "peft/adapter_config.json");
  const auto with = [&](const std::string& from, const std::string& to) {
    std::string text = original;
    scratch.write("peft/adapter_config.json", text.replace(text.find(from), from.size(), to));
    return tune("--adapter peft --steps 1");
  };
  EXPECT_TRUE(is_refusal(with(R"("use_dora": false)", R"("use_dora": true)"), {"use_dora"}));
  EXPECT_TRUE(is_refusal(with(R"("rank_pattern": {})", R"("rank_pattern": {"q_proj": 2})"), {"rank_pattern"}));
  EXPECT_TRUE(is_refusal(with(R"("bias": "none")", R"("bias": "all")"), {"bias"}));
  EXPECT_TRUE(is_refusal(with(R"("init_lora_weights": false)", R"("init_lora_weights": "pissa")"), {"pissa"}));
  EXPECT_TRUE(is_refusal(with(R"("r": 4)", R"("r": 8)"), {"lora_A", "[8, 32]"}));
  EXPECT_TRUE(is_refusal(with(R"(q_proj")", R"(k_proj")"), {"target_modules", "q_proj"}));
  EXPECT_THAT(with(R"("lora_dropout": 0.0)", R"("lora_dropout": 0.1)").out, ::testing::HasSubstr("trains without"));
}

TEST_F(Adapters, TheHeadThatPeftSavesBesideItsAdapterMustBeTheModels) {
  copy_fixture("qwen2", "tied");
  const std::string weights = "head/adapter_model.safetensors", own = "base_model.model.lm_head.base_layer.weight";
  ASSERT_TRUE(ok(tune("--model tied --lora 2 --lora-targets lm_head --steps 1 --export head")));
  ASSERT_TRUE(ok(tune("--model tied --adapter head --steps 1 --out without")));
  const TensorStore adapter = store_of(scratch / weights);
  std::map<std::string, std::vector<float>> values{
      {own, values_in("tied/model.safetensors", "model.embed_tokens.weight")}};
  std::vector<TensorSpec> specs{{own, store_of(scratch / "tied/model.safetensors").shape("model.embed_tokens.weight")}};
  for (const std::string& name : adapter.names()) {
    values[name] = values_in(weights, name);
    specs.push_back({name, adapter.shape(name)});
  }
  const auto save = [&] {
    std::string file = detail::safetensors_header(specs);
    for (const TensorSpec& spec : specs) file.append(reinterpret_cast<char*>(values[spec.name].data()), spec.bytes());
    scratch.write(weights, file);
  };
  save();
  ASSERT_TRUE(ok(tune("--model tied --adapter head --steps 1 --out with")));
  EXPECT_EQ(logged("with", "loss"), logged("without", "loss"));
  EXPECT_TRUE(ok(weft("plan --model tied --adapter head --seq 16")));
  values[own][values[own].size() / 2] += 1e-4F;
  save();
  EXPECT_TRUE(is_refusal(tune("--model tied --adapter head --steps 1"), {own, "other values"}));
}

TEST_F(Adapters, MistakesAreRefusedAndLoseNothing) {
  EXPECT_TRUE(is_refusal(tune("--lora 2 --lora-targets query"), {"\"query\"", "q_proj"}));
  EXPECT_TRUE(is_refusal(tune("--lora-alpha 2"), {"--lora RANK"}));
  EXPECT_TRUE(is_refusal(tune("--merge --export e"), {"--merge", "--lora"}));
  EXPECT_TRUE(is_refusal(tune("--lora 2 --merge"), {"--merge", "--export"}));
  EXPECT_TRUE(is_refusal(tune("--freeze nothing"), {"--freeze nothing", "embed_tokens.weight"}));
  EXPECT_TRUE(is_refusal(tune("--adapter peft --lora 8"), {"rank 4", "rank 8"}));
  EXPECT_TRUE(is_refusal(tune("--adapter peft --export peft"), {"overwrite the --adapter"}));
  EXPECT_TRUE(is_refusal(tune("--lora 2 --export peft --overwrite"), {"weft didn't export"}));
  copy_fixture("qwen2", "tied");
  EXPECT_TRUE(is_refusal(tune("--model tied --lora 2 --lora-targets lm_head --merge --export e"), {"lm_head", "tied"}));

  ASSERT_TRUE(ok(tune("--lora 2 --steps 1 --out run --export first")));
  EXPECT_TRUE(is_refusal(tune("--lora 3 --steps 1 --export first"), {"another run", "--overwrite"}));
  EXPECT_TRUE(is_refusal(weft("export run base --merge --overwrite"), {"base model"}));
  EXPECT_TRUE(ok(weft("train --out run --steps 2")));
}

TEST_F(Adapters, ACheckpointOfVersion2Resumes) {
  copy_fixture("run-lora-v2", "run");
  copy_fixture("qwen2", "qwen2");
  ASSERT_TRUE(ok(weft("train --out run --model qwen2 --data tokens.bin --steps 4 --mesh dp=1")));
  const JsonField expected = JsonField::parse(contents_of("tests/fixtures/qwen2-lora/expected.json"), "expected");
  EXPECT_NEAR(logged("run", "loss").back() / expected["loss"].elements()[3].number(0, 99), 1, 2e-5);
}

}  // namespace
}  // namespace weft::testing
