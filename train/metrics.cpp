#include "weft/train/metrics.h"

#include "weft/runtime/error.h"
#include "weft/runtime/words.h"

namespace weft {

const Metrics::Values& Metrics::values() const {
  static const Values none;
  return values_ ? *values_ : none;
}

double Metrics::operator[](std::string_view name) const {
  if (const auto found = values().find(name); found != end()) return found->second;
  std::vector<std::string_view> names;
  for (const auto& [own, value] : values()) names.push_back(own);
  fail("the step has no metric \"{}\"; it has {}.", name, detail::quoted_list(names));
}

}  // namespace weft
