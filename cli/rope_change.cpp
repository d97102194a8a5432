#include "weft/cli/rope_change.h"

#include <algorithm>
#include <cmath>

#include "weft/models/config_json.h"
#include "weft/models/rope_json.h"
#include "weft/runtime/error.h"

namespace weft::cli {

using namespace detail;

namespace {

using ScalingKind = RopeScaling::Kind;

bool has_original_positions(ScalingKind kind) { return kind == ScalingKind::llama3 || kind == ScalingKind::yarn; }

/// The length of the sequences that the model's unscaled RoPE was trained on.
int64_t pretrained_positions(const ModelConfig& config, const RopeScaling& scaling) {
  if (has_original_positions(scaling.kind)) return scaling.original_positions;
  return std::clamp<int64_t>(std::llround(static_cast<double>(config.max_positions) / scaling.factor), 1, INT32_MAX);
}

}  // namespace

std::vector<std::pair<std::string, RopeScaling::Kind>> rope_scaling_names() {
  using enum RopeScaling::Kind;
  return {{"none", none}, {"linear", linear}, {"llama3", llama3}, {"yarn", yarn}};
}

void RopeChange::apply(ModelSource& model) const {
  if (!*this) return;
  std::string text = model.config.to_json(DType::f32, model.files.at(kConfigFile));
  std::optional<RopeSettings> rope = read_main_rope(text);
  check(rope.has_value(),
        "a {} model has no RoPE; leave out --rope-scaling, --rope-factor, --rope-original-seq and --rope-theta.",
        model.config.family);
  RopeScaling& result = rope->scaling;
  const int64_t original = original_seq.value_or(pretrained_positions(model.config, result));
  if (scaling && *scaling != result.kind) {
    check(factor || *scaling == ScalingKind::none,
          "--rope-scaling needs --rope-factor: how many times longer the context is to be than the {} positions of "
          "pretraining.",
          original);
    result = {.kind = *scaling};
  }
  check(result.kind != ScalingKind::none || (!factor && !original_seq),
        "--rope-factor and --rope-original-seq need a kind of scaling, such as --rope-scaling yarn.");
  result.factor = factor.value_or(result.factor);
  result.original_positions = original;
  rope->theta = theta.value_or(rope->theta);

  text = with_main_rope(text, *rope);
  const int64_t extended = std::llround(static_cast<double>(original) * result.factor);
  if (factor && extended > model.config.max_positions)
    text = with_config_number(text, "max_position_embeddings", extended);
  model.config = ModelConfig::parse(text, "the config.json with the new RoPE");
  model.files[kConfigFile] = model.config.to_json(DType::f32, text);
}

std::string describe_rope(const ModelConfig& config) {
  const std::optional<RopeSettings> rope = read_main_rope(config.to_json(DType::f32));
  if (!rope) return {};
  const RopeScaling& scaling = rope->scaling;
  std::string text = fmt::format("theta {}", rope->theta);
  for (const auto& [name, kind] : rope_scaling_names()) {
    if (kind == scaling.kind && kind != ScalingKind::none)
      text += fmt::format(", with {} scaling by {}", name, scaling.factor);
  }
  if (has_original_positions(scaling.kind)) text += fmt::format(" from {} positions", scaling.original_positions);
  return text;
}

}  // namespace weft::cli
