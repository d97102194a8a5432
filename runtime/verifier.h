#pragma once

#include <unordered_map>
#include <vector>

#include "weft/runtime/program.h"

namespace weft::detail {

/// Checks that the passes have kept a program's meaning, so that a fault in one gives an error and never a wrong loss.
/// It goes through the program once before the passes and once after them.
///
/// - Each read must see the same writes as it did before, and memory that outlasts the program must end with the same.
/// - Nothing may touch a collective's output, or change its input, between its start and its wait.
/// - Each start must have one wait, and no call of a collective may be in flight twice.
class Verifier {
 public:
  /// Takes the program as it was recorded.
  explicit Verifier(const Program& recorded);

  /// Throws an Error that names the instruction and the operand, unless `optimized` does what was recorded.
  void check(const Program& optimized) const;

 private:
  /// What a program's reads see. Each number is a hash of the ids of the writes that made the values.
  struct Dataflow {
    std::vector<uint64_t> seen;                  ///< For each operand of each instruction in turn.
    std::unordered_map<uint64_t, size_t> first;  ///< By an instruction's id, where its operands begin in `seen`.
    std::unordered_map<const Allocation*, uint64_t> results;  ///< What lies outside the arena at the end.
    size_t effects = 0;  ///< How many sends, receives and instructions with no output there are.
  };

  static Dataflow trace(const Program& program);

  Dataflow recorded_;
};

}  // namespace weft::detail
