#include "weft/runtime/program.h"

namespace weft {

std::string to_string(const Program& program) {
  std::string text;
  for (const Instruction& instruction : program) {
    if (instruction.phase == Instruction::Phase::start) text += "start ";
    if (instruction.phase == Instruction::Phase::wait) text += "wait ";
    text += instruction.action.name;
    if (!instruction.context.scope.empty()) text += " in " + instruction.context.scope;
    text += '\n';
  }
  return text;
}

}  // namespace weft
