#include "weft/models/family.h"

#include <fmt/format.h>

namespace weft::detail {
namespace {

constexpr ModelType kModelTypes[] = {
    {"llama", "LlamaForCausalLM", llama_family},
    {"mistral", "MistralForCausalLM", llama_family},
    {"qwen2", "Qwen2ForCausalLM", llama_family},
    {"qwen3", "Qwen3ForCausalLM", llama_family},
    {"gpt2", "GPT2LMHeadModel", gpt2_family},
    {"gemma3_text", "Gemma3ForCausalLM", gemma3_family},
    {"qwen3_moe", "Qwen3MoeForCausalLM", qwen3_moe_family},
    {"mixtral", "MixtralForCausalLM", mixtral_family},
};

}  // namespace

const ModelType& model_type_of(const JsonField& config) {
  const JsonField name = config["model_type"];
  std::string known;
  for (const ModelType& type : kModelTypes) {
    if (name && name.string() == type.name) return type;
    known += fmt::format("{}\"{}\"", known.empty() ? "" : ", ", type.name);
  }
  // Loading such a folder as a Gemma3ForCausalLM would give random weights, so the way out is spelled in full.
  if (name && name.string() == "gemma3") {
    name.refuse(
        "weft trains only the text part of a Gemma 3. In Python, save that part by itself with "
        "AutoModel.from_pretrained(FOLDER).language_model.save_pretrained(TEXT_FOLDER), and its tokenizer with "
        "AutoTokenizer.from_pretrained(FOLDER).save_pretrained(TEXT_FOLDER)");
  }
  name.refuse("weft trains only " + known);
}

}  // namespace weft::detail
