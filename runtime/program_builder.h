#pragma once

#include <functional>
#include <list>
#include <unordered_map>

#include "weft/runtime/program.h"

namespace weft::detail {

/// Collects the instructions of a recording. They keep their order, except for drafts.
///
/// A draft is one way to compute a result that a later op may get for free. The fused loss is the example: its backward
/// pass makes the logits anyway, and the loss with them. So the draft is held back, along with whatever depends on it,
/// such as `loss + aux`. If the later op comes in time, it replaces the draft and the dependents follow it. The draft
/// itself runs only if the result is sent to another rank first, if the later op needs it, or if that op never comes.
class ProgramBuilder {
 public:
  void append(Instruction instruction);
  /// Not counting what is held.
  size_t size() const { return program_.size(); }
  /// Puts what `body` appends at `position` instead.
  void insert(size_t position, const std::function<void()>& body);

  /// Holds back what `body` appends, under the number `draft`.
  void append_draft(uint64_t draft, const std::function<void()>& body);
  /// Appends what `body` does, which must include writing `result`, and drops the draft if it is still held.
  void replace_draft(uint64_t draft, const Allocation* result, const std::function<void()>& body);

  /// Appends all that is held, drafts included.
  void release_all();
  Program finish();

 private:
  struct Held {
    Instruction instruction;
    uint64_t draft = 0;  ///< 0 for an instruction that only depends on one.
  };
  /// How many held instructions read an allocation, and how many write it.
  struct Holds {
    int64_t reads = 0, writes = 0;
  };

  Program collect(const std::function<void()>& body);
  void hold(Instruction instruction, uint64_t draft);
  void count_uses(const Instruction& instruction, int64_t change);
  bool conflicts_with_held(const Instruction& instruction, const Allocation* ignored = nullptr) const;
  void release_first();

  Program program_;
  Program* diverted_ = nullptr;
  std::list<Held> held_;
  std::unordered_map<const Allocation*, Holds> holds_;
};

}  // namespace weft::detail
