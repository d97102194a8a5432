#include "weft/models/llama_plan.h"

#include "weft/fsdp/fully_shard.h"
#include "weft/fsdp/replicate.h"
#include "weft/runtime/error.h"
#include "weft/tp/parallelize.h"

namespace weft {
namespace {

ParallelPlan tensor_parallel_plan(const LlamaConfig& config, int ranks) {
  const Shard by_token{0};
  ParallelPlan plan{
      {"embed_tokens", RowwiseParallel{.output = by_token}},
      {"layers.*.*_layernorm", SequenceParallel{}},
      {"layers.*.self_attn.o_proj", RowwiseParallel{config.head_dim, by_token}},
      {"layers.*.mlp.gate_proj", ColwiseParallel{}},
      {"layers.*.mlp.up_proj", ColwiseParallel{}},
      {"layers.*.mlp.down_proj", RowwiseParallel{.output = by_token}},
      {"norm", SequenceParallel{}},
      {"lm_head", ColwiseParallel{}},
  };
  // KV heads that don't divide among the ranks stay whole, and each rank projects its own tokens.
  plan.emplace_back(config.kv_heads % ranks == 0 ? "layers.*.self_attn.[qkv]_proj" : "layers.*.self_attn.q_proj",
                    ColwiseParallel{config.head_dim});
  return plan;
}

void shard_by_block(Llama& model, const DeviceMesh& mesh, bool reshard_after_forward) {
  if (!model.config.tie_embeddings) {
    fully_shard(model.embed_tokens, mesh);
    fully_shard(model.lm_head, mesh, {.reshard_after_forward = false});
  }
  for (LlamaBlock& layer : model.layers) {
    // The last block's backward follows its forward too closely for a second gather to save any memory.
    fully_shard(layer, mesh, {reshard_after_forward && &layer != &model.layers[model.layers.size() - 1]});
  }
  fully_shard(model, mesh);
}

}  // namespace

DeviceMesh data_mesh(const DeviceMesh& mesh) {
  std::vector<std::string> axes{"replicate", "dp"};
  std::erase_if(axes, [&](const std::string& axis) { return !mesh.has_axis(axis); });
  return mesh.slice(axes);
}

void parallelize_llama(Llama& model, const DeviceMesh& mesh, const LlamaPlanOptions& options) {
  if (mesh.has_axis("tp")) parallelize_module(model, mesh["tp"], tensor_parallel_plan(model.config, mesh["tp"].size()));
  for (LlamaBlock& layer : model.layers) recompute(layer, options.recompute);
  if (mesh.has_axis("dp")) {
    shard_by_block(model, data_mesh(mesh), options.reshard_after_forward);
  } else {
    replicate(model);
  }
  check(options.cuts.empty() || mesh.has_axis("pp"), "cuts need a pp axis, which the mesh {} lacks.",
        to_string(mesh.shape()));
  if (mesh.has_axis("pp")) {
    split_stages(model, mesh["pp"], {.blocks = "layers.*", .cuts = options.cuts, .schedule = options.schedule});
  }
}

}  // namespace weft
