#include "weft/models/llama_plan.h"

#include "weft/mesh/axis_roles.h"

namespace weft {

ModelPlan detail::llama_plan(const LlamaConfig& config, const MeshShape& mesh) {
  const Shard by_token{0};
  // KV heads that don't divide among the ranks stay whole, and each rank projects its own tokens.
  const bool splits_kv = config.kv_heads % size_of_axis(mesh, kTensorAxis) == 0;
  return {
      .embedding = "embed_tokens",
      .blocks = "layers.*",
      .tensor_parallel = {
          {"embed_tokens", RowwiseParallel{.output = by_token}},
          {"layers.*.*_layernorm", SequenceParallel{}},
          {splits_kv ? "layers.*.self_attn.[qkv]_proj" : "layers.*.self_attn.q_proj", ColwiseParallel{config.head_dim}},
          {"layers.*.self_attn.o_proj", RowwiseParallel{config.head_dim, by_token}},
          {"layers.*.mlp.gate_proj", ColwiseParallel{}},
          {"layers.*.mlp.up_proj", ColwiseParallel{}},
          {"layers.*.mlp.down_proj", RowwiseParallel{.output = by_token}},
          {"norm", SequenceParallel{}},
          {"lm_head", ColwiseParallel{}},
      }};
}

ModelPlan Llama::plan(const MeshShape& mesh) const { return detail::llama_plan(config, mesh); }

}  // namespace weft
