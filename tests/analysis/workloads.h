#pragma once

#include "tests/parallel/llama_run.h"
#include "weft/analysis/workload.h"
#include "weft/models/hugging_face.h"

namespace weft::testing {

inline Workload workload_of(const LlamaRun& run) {
  return [run](const DeviceMesh& mesh, const StepFunction& step) {
    LlamaRank rank(run, mesh);
    step(rank.trainer, rank.batch(0));
  };
}

/// With a batch of zeros, which each rank makes only its own part of.
inline Workload blank_workload_of(const LlamaRun& run) {
  return [run](const DeviceMesh& mesh, const StepFunction& step) {
    LlamaRank rank(run, mesh);
    step(rank.trainer, zero_batch(data_mesh(mesh), run.batch, run.seq));
  };
}

/// A Qwen3-MoE with 5 experts, and 12 heads in 3 groups. Its tokens are all the same, and so go to the same experts.
inline Workload sparse_workload(int64_t batch, int64_t seq) {
  const ModelConfig config = ModelConfig::parse(
      R"({"model_type": "qwen3_moe", "vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "head_dim": 8,
          "num_attention_heads": 12, "num_key_value_heads": 3, "num_experts": 5, "num_experts_per_tok": 2,
          "moe_intermediate_size": 16})",
      "a test");
  return [=](const DeviceMesh& mesh, const StepFunction& step) {
    const std::unique_ptr<LanguageModel> model = config.build();
    parallelize_model(*model, mesh);
    Trainer trainer(*model, mesh, AdamW{}, [&](const Batch& part) { return model->loss(part); });
    step(trainer, zero_batch(data_mesh(mesh), batch, seq));
  };
}

}  // namespace weft::testing
