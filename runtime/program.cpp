#include "weft/runtime/program.h"

namespace weft {

using namespace detail;

double Instruction::bytes() const {
  int64_t total = 0;
  for (const Use& use : uses) {
    total += (use.access == Access::accumulate ? 2 : 1) * use.view.size() * size_of(use.view.dtype);
  }
  return static_cast<double>(total);
}

std::string name_with_phase(const Instruction& instruction) {
  constexpr const char* kVerbs[] = {"", "start ", "wait "};
  return kVerbs[static_cast<int>(instruction.phase)] + instruction.action.name;
}

std::string to_string(const Instruction& instruction) {
  const std::string& scope = instruction.context.scope;
  return name_with_phase(instruction) + (scope.empty() ? "" : " in " + scope);
}

std::string to_string(const Program& program) {
  std::string text;
  for (const Instruction& instruction : program) text += to_string(instruction) + '\n';
  return text;
}

}  // namespace weft
