#pragma once

#include <source_location>
#include <string>
#include <vector>

#include "weft/analysis/search.h"

// Plans as text, for a person to read.

namespace weft {

/// Memory, collectives and FLOPs, with a column for each kind of rank.
std::string to_string(const Plan& plan);
/// A line for each instruction. A collective's has its size and the line of the model that led to it.
std::string list_programs(const RankPlan& plan);
/// A table of the first `rows`.
std::string list_candidates(const std::vector<Candidate>& candidates, size_t rows, const StepWork& work);
/// A few lines on the step's time, where it goes, and the rates that follow from it.
std::string describe_estimate(const Estimate& estimate, const Hardware& hardware, const StepWork& work);

/// "models/llama.cpp:25"; empty for no place.
std::string to_string(const std::source_location& source);
const char* name_of(Recompute recompute);

}  // namespace weft
