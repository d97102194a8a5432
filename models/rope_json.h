#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>

#include "weft/models/rope_scaling.h"
#include "weft/train/io/json.h"

// RoPE's settings in a config.json.

namespace weft::detail {

/// Throws unless `partial_rotary_factor` is absent or 1.
void refuse_partial_rotation(const JsonField& fraction);

double parse_rope_theta(const JsonField& field, double absent);
/// `rope` is an object such as `rope_scaling`, which may be absent or empty.
RopeScaling parse_rope_scaling(const JsonField& root, const JsonField& rope);
/// Such an object, as recent releases of transformers spell it.
nlohmann::json rope_scaling_json(const RopeScaling& scaling);

struct RopeSettings {
  double theta = 0;
  RopeScaling scaling;
};

/// In a config.json that ModelConfig::to_json has written: the model's RoPE if it has one, or of two, that of the
/// layers without a window.
std::optional<RopeSettings> read_main_rope(std::string_view config);
/// The same config with other settings for that RoPE, spelled only as transformers 5 spells them.
std::string with_main_rope(std::string_view config, const RopeSettings& rope);

}  // namespace weft::detail
