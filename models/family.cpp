#include "weft/models/family.h"

#include <fmt/core.h>

namespace weft::detail {
namespace {

constexpr ModelType kModelTypes[] = {
    {"llama", "LlamaForCausalLM", llama_family},
    {"mistral", "MistralForCausalLM", llama_family},
    {"qwen2", "Qwen2ForCausalLM", llama_family},
    {"qwen3", "Qwen3ForCausalLM", llama_family},
};

}  // namespace

const ModelType& model_type_of(const JsonField& config) {
  const JsonField name = config["model_type"];
  std::string known;
  for (const ModelType& type : kModelTypes) {
    if (name && name.string() == type.name) return type;
    known += fmt::format("{}\"{}\"", known.empty() ? "" : ", ", type.name);
  }
  name.refuse("weft trains only " + known);
}

}  // namespace weft::detail
