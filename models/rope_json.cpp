#include "weft/models/rope_json.h"

#include <nlohmann/json.hpp>

#include "weft/models/config_json.h"

namespace weft::detail {
namespace {

double positive_number(const JsonField& field) { return field.number(1e-6, 1e18); }

/// To transformers, YaRN's optional numbers are absent also where they are 0.
double nonzero_or(const JsonField& field, double absent) {
  return field && field.number(0, 1e18) != 0 ? positive_number(field) : absent;
}

int64_t parse_original_positions(const JsonField& root, const JsonField& rope) {
  JsonField positions = root["original_max_position_embeddings"];
  if (!positions) positions = rope["original_max_position_embeddings"];
  if (!positions) positions = root["max_position_embeddings"];
  return positions.integer(1, INT32_MAX);
}

RopeScaling parse_llama3_scaling(const JsonField& root, const JsonField& rope) {
  const RopeScaling scaling{RopeScaling::Kind::llama3, positive_number(rope["factor"]),
                            positive_number(rope["low_freq_factor"]), positive_number(rope["high_freq_factor"]),
                            parse_original_positions(root, rope)};
  if (scaling.high_frequency_factor <= scaling.low_frequency_factor) {
    rope["high_freq_factor"].refuse("it must exceed low_freq_factor");
  }
  return scaling;
}

RopeScaling parse_yarn(const JsonField& root, const JsonField& rope) {
  RopeScaling yarn{.kind = RopeScaling::Kind::yarn, .original_positions = parse_original_positions(root, rope)};
  const JsonField factor = rope["factor"];
  yarn.factor = factor.present() && !factor
                    ? positive_number(root["max_position_embeddings"]) / static_cast<double>(yarn.original_positions)
                    : positive_number(factor);
  yarn.beta_slow = nonzero_or(rope["beta_slow"], yarn.beta_slow);
  yarn.beta_fast = nonzero_or(rope["beta_fast"], yarn.beta_fast);
  yarn.truncate = !rope["truncate"].present() || flag_or(rope["truncate"], false);

  const double mscale = nonzero_or(rope["mscale"], 0), mscale_all_dim = nonzero_or(rope["mscale_all_dim"], 0);
  if (const JsonField given = rope["attention_factor"]) {
    yarn.attention_factor = positive_number(given);
  } else if (mscale > 0 && mscale_all_dim > 0) {
    yarn.attention_factor = yarn_magnitude(yarn.factor, mscale) / yarn_magnitude(yarn.factor, mscale_all_dim);
  }
  return yarn;
}

/// Defaults are left out, since older readers warn of keys that they don't know.
nlohmann::json yarn_json(const RopeScaling& yarn) {
  const RopeScaling defaults;
  nlohmann::json rope = {
      {"rope_type", "yarn"}, {"factor", yarn.factor}, {"original_max_position_embeddings", yarn.original_positions}};
  if (yarn.beta_slow != defaults.beta_slow) rope["beta_slow"] = yarn.beta_slow;
  if (yarn.beta_fast != defaults.beta_fast) rope["beta_fast"] = yarn.beta_fast;
  if (!yarn.truncate) rope["truncate"] = false;
  if (yarn.attention_factor > 0) rope["attention_factor"] = yarn.attention_factor;
  return rope;
}

}  // namespace

void refuse_partial_rotation(const JsonField& fraction) {
  if (fraction && fraction.number(0, 1) != 1) fraction.refuse("weft rotates the whole of each head");
}

double parse_rope_theta(const JsonField& field, double absent) { return field ? positive_number(field) : absent; }

RopeScaling parse_rope_scaling(const JsonField& root, const JsonField& rope) {
  if (!rope) return {};
  refuse_partial_rotation(rope["partial_rotary_factor"]);
  const JsonField type = rope["rope_type"] ? rope["rope_type"] : rope["type"];
  if (!type || type.string() == "default") return {};
  if (type.string() == "linear") return {RopeScaling::Kind::linear, positive_number(rope["factor"])};
  if (type.string() == "llama3") return parse_llama3_scaling(root, rope);
  if (type.string() == "yarn") return parse_yarn(root, rope);
  type.refuse(R"(weft implements only "default", "linear", "llama3" and "yarn")");
}

nlohmann::json rope_scaling_json(const RopeScaling& scaling) {
  if (scaling.kind == RopeScaling::Kind::none) return {{"rope_type", "default"}};
  if (scaling.kind == RopeScaling::Kind::linear) return {{"rope_type", "linear"}, {"factor", scaling.factor}};
  if (scaling.kind == RopeScaling::Kind::yarn) return yarn_json(scaling);
  return {{"rope_type", "llama3"},
          {"factor", scaling.factor},
          {"low_freq_factor", scaling.low_frequency_factor},
          {"high_freq_factor", scaling.high_frequency_factor},
          {"original_max_position_embeddings", scaling.original_positions}};
}

std::optional<RopeSettings> read_main_rope(std::string_view config) {
  const JsonField root = JsonField::parse(config, "config.json");
  JsonField rope = root["rope_parameters"];
  if (!rope) return std::nullopt;
  if (rope["full_attention"]) rope = rope["full_attention"];
  return RopeSettings{positive_number(rope["rope_theta"]), parse_rope_scaling(root, rope)};
}

std::string with_main_rope(std::string_view config, const RopeSettings& rope) {
  nlohmann::json root = parse_for_editing(config);
  // Each of these would override the new settings.
  for (const char* key : {"rope_scaling", "rope_theta", "original_max_position_embeddings"}) root.erase(key);
  nlohmann::json& all = root["rope_parameters"];
  nlohmann::json& settings = all.contains("full_attention") ? all["full_attention"] : all;
  settings = rope_scaling_json(rope.scaling);
  settings["rope_theta"] = rope.theta;
  return root.dump(2) + "\n";
}

}  // namespace weft::detail
