#include "weft/models/gpt2.h"

namespace weft {

ModelPlan Gpt2::plan(const MeshShape& /*mesh*/) const {
  const Shard by_token{0};
  return {.embedding = "wte",
          .blocks = "h.*",
          .tensor_parallel =
              {
                  {"wte", RowwiseParallel{.output = by_token}},
                  {"wpe", SequenceParallel{}},
                  {"**.ln_*", SequenceParallel{}},
                  {"h.*.attn.[qkv]_proj", ColwiseParallel{config.head_dim()}},
                  {"h.*.attn.c_proj", RowwiseParallel{config.head_dim(), by_token}},
                  {"h.*.mlp.c_fc", ColwiseParallel{}},
                  {"h.*.mlp.c_proj", RowwiseParallel{.output = by_token}},
                  {"lm_head", ColwiseParallel{}},
              },
          .context_parallel = {{"w[tp]e", ContextParallel{}}}};
}

}  // namespace weft
