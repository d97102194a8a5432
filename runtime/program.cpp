#include "weft/runtime/program.h"

#include <typeinfo>

#include "weft/runtime/error.h"

namespace weft {
namespace {

struct PlacedError : Error {
  using Error::Error;
};

}  // namespace

void detail::rethrow_at(const Context& context) {
  try {
    throw;
  } catch (const Error& error) {
    const bool has_line = context.source.line() > 0;
    if (typeid(error) != typeid(Error) || (context.scope.empty() && !has_line)) throw;
    const std::string module =
        context.scope.empty() ? "" : fmt::format("in \"{}\"{}", context.scope, has_line ? ", " : "");
    const std::string line = has_line ? fmt::format("at {}:{}", context.source.file_name(), context.source.line()) : "";
    throw PlacedError(fmt::format("{} ({}{})", error.what(), module, line));
  }
}

using namespace detail;

double Instruction::bytes() const {
  int64_t total = 0;
  for (const Use& use : uses) {
    total += (use.access == Access::accumulate ? 2 : 1) * use.view.size() * size_of(use.view.dtype);
  }
  return action.expected_share * static_cast<double>(total);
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
