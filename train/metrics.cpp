#include "weft/train/metrics.h"

#include "weft/runtime/error.h"

namespace weft {

const Metrics::Values& Metrics::values() const {
  static const Values none;
  return values_ ? *values_ : none;
}

double Metrics::operator[](std::string_view name) const {
  if (const auto found = values().find(name); found != end()) return found->second;
  std::string names;
  for (const auto& [own, value] : values()) names += fmt::format("{}\"{}\"", names.empty() ? "" : ", ", own);
  fail("the step has no metric \"{}\"; it has {}.", name, names.empty() ? "none" : names);
}

}  // namespace weft
