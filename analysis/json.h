#pragma once

#include <optional>
#include <string>
#include <vector>

#include "weft/analysis/search.h"

namespace weft {

namespace detail {

/// `text` in quotes, escaped.
std::string json_string(std::string_view text);

}  // namespace detail

std::string to_json(const Plan& plan, const std::optional<Estimate>& estimate = {}, const StepWork& work = {});
/// `command` is how to run the first.
std::string to_json(const std::vector<Candidate>& candidates, const std::string& command, const StepWork& work = {});

}  // namespace weft
