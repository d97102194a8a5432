#pragma once

#include <functional>
#include <memory>
#include <set>
#include <vector>

#include "weft/runtime/device.h"
#include "weft/runtime/planner.h"
#include "weft/runtime/program.h"

namespace weft::detail {

/// A recorded program, optimised, verified and planned, that replays without allocating.
class Executable {
 public:
  /// For `lenders`, see `plan_memory`.
  Executable(Device& device, Program program, std::span<const Allocation* const> lenders = {});
  Executable(const Executable&) = delete;
  Executable& operator=(const Executable&) = delete;

  const Program& program() const { return *program_; }
  /// The same, for a reader that may outlive this object.
  const std::shared_ptr<const Program>& shared_program() const { return program_; }
  const MemoryPlan& memory_plan() const { return plan_; }
  size_t arena_bytes() const { return plan_.bytes; }

  /// Gives the program at least arena_bytes() for its temporaries. Programs that run in turn can share one arena;
  /// null takes it away.
  /// With `poison`, a debugging aid, memory is filled with NaN whenever no temporary lives in it.
  void bind(std::shared_ptr<std::byte> arena, bool poison = false);

  /// Queues the program on its device. If `bind` has not been called, it first takes an arena of its own.
  void run();

 private:
  std::byte* address_of(const Allocation* allocation) const;
  void queue_instructions() const;

  std::shared_ptr<Device> device_;
  std::shared_ptr<const Program> program_;
  MemoryPlan plan_;
  std::set<const Allocation*> copies_;  ///< Those of its operands that have a `refresh`.
  std::shared_ptr<std::byte> arena_;
  bool poison_ = false;
  std::vector<std::vector<View>> views_;  ///< For each instruction.
  std::function<void()> replay_;
};

}  // namespace weft::detail
