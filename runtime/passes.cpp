#include "weft/runtime/passes.h"

#include <algorithm>
#include <deque>
#include <ranges>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "weft/runtime/verifier.h"

namespace weft::detail {
namespace {

using Phase = Instruction::Phase;

/// Whether one side writes an allocation that the other uses, so that they must stay in order.
bool conflict(const Instruction& a, const Instruction& b) {
  return std::ranges::any_of(a.uses, [&](const Use& x) {
    return x.allocation && std::ranges::any_of(b.uses, [&](const Use& y) {
             return x.allocation == y.allocation && (x.writes() || y.writes());
           });
  });
}

/// Turns `instruction` into its wait, and returns its start.
Instruction split_off_start(Instruction& instruction) {
  Instruction start = instruction;
  start.phase = Phase::start;
  instruction.phase = Phase::wait;
  return start;
}

bool is_between_temporaries(const Instruction& instruction) {
  return instruction.context.overlap == Overlap::none && !instruction.is_point_to_point() &&
         std::ranges::all_of(instruction.uses,
                             [](const Use& use) { return use.allocation && use.allocation->in_arena(); });
}

/// The deferred groups that have begun and not finished, oldest first.
class DeferredQueue {
 public:
  using Group = std::deque<Instruction>;

  explicit DeferredQueue(Program& output) : output_(output) {}

  void add(Group group) {
    const void* target = group.front().context.defer_target;
    const auto has_same_target = [&](const Group& older) { return older.front().context.defer_target == target; };
    while (target && std::ranges::any_of(groups_, has_same_target)) advance();
    groups_.push_back(std::move(group));
    advance();
  }

  void finish() {
    while (!groups_.empty()) advance();
  }

  bool blocks(const Instruction& instruction) const {
    return std::ranges::any_of(groups_, [&](const Group& group) {
      return std::ranges::any_of(group, [&](const Instruction& waiting) { return conflict(waiting, instruction); });
    });
  }

 private:
  /// Takes every group as far as the start of its next collective.
  void advance() {
    for (Group& group : groups_) {
      while (!group.empty() && (!group.front().asynchronous() || group.front().phase != Phase::whole)) {
        output_.push_back(std::move(group.front()));
        group.pop_front();
      }
      if (!group.empty()) output_.push_back(split_off_start(group.front()));
    }
    std::erase_if(groups_, [](const Group& group) { return group.empty(); });
  }

  Program& output_;
  std::vector<Group> groups_;
};

}  // namespace

void optimize(Program& program) {
  const Verifier verifier(program);
  remove_dead_code(program);
  prefetch(program);
  defer(program);
  verifier.check(program);
}

void remove_dead_code(Program& program) {
  std::unordered_set<const Allocation*> read_later;
  std::unordered_set<uint64_t> awaited;
  const auto matters = [&](const Use& use) {
    return use.writes() && (!use.allocation->in_arena() || read_later.contains(use.allocation.get()));
  };
  Program kept;
  for (Instruction& instruction : std::views::reverse(program)) {
    const bool needed = instruction.phase == Phase::start
                            ? awaited.contains(instruction.id)
                            : instruction.context.required || instruction.is_point_to_point() ||
                                  std::ranges::any_of(instruction.uses, matters) ||
                                  std::ranges::none_of(instruction.uses, &Use::writes);
    if (!needed) continue;
    if (instruction.phase == Phase::wait) awaited.insert(instruction.id);
    for (const Use& use : instruction.uses) {
      if (use.access != Access::write) read_later.insert(use.allocation.get());
    }
    kept.push_back(std::move(instruction));
  }
  std::ranges::reverse(kept);
  program = std::move(kept);
}

void prefetch(Program& program) {
  std::vector<Program> starts_before(program.size());
  std::vector<bool> has_moved(program.size());
  std::unordered_map<const void*, size_t> idle_from;  // By communicator.
  for (size_t i = 0; i < program.size(); ++i) {
    Instruction& instruction = program[i];
    const Overlap overlap = instruction.context.overlap;
    if (!instruction.asynchronous() || overlap == Overlap::defer) continue;
    // A prefetch never goes ahead of a collective that is needed sooner, which would have to queue behind it.
    const size_t after_previous = std::exchange(idle_from[instruction.communication()->communicator], i + 1);
    if (instruction.phase != Phase::whole || (overlap != Overlap::prefetch && !is_between_temporaries(instruction))) {
      continue;
    }
    const size_t earliest = overlap == Overlap::prefetch ? after_previous : 0;
    // The kernels that prepare what a prefetch sends, as by quantising it, go along with it.
    size_t first = i;
    while (overlap == Overlap::prefetch && first > earliest && !program[first - 1].asynchronous() &&
           program[first - 1].context.defer_group == instruction.context.defer_group) {
      --first;
    }
    const std::span moved(&program[first], i + 1 - first);
    size_t place = first;
    const auto is_blocked = [&](const Instruction& each) { return conflict(program[place - 1], each); };
    while (place > earliest && std::ranges::none_of(moved, is_blocked)) --place;
    const bool passes_a_product = std::any_of(&program[place], &instruction, std::mem_fn(&Instruction::is_product));
    if (overlap == Overlap::prefetch ? place == first : !passes_a_product) continue;
    for (size_t kernel = first; kernel < i; ++kernel) {
      starts_before[place].push_back(program[kernel]);
      has_moved[kernel] = true;
    }
    starts_before[place].push_back(split_off_start(instruction));
  }
  Program output;
  for (size_t i = 0; i < program.size(); ++i) {
    std::ranges::move(starts_before[i], std::back_inserter(output));
    if (!has_moved[i]) output.push_back(std::move(program[i]));
  }
  program = std::move(output);
}

void defer(Program& program) {
  Program output;
  DeferredQueue deferred(output);
  for (auto next = program.begin(); next != program.end();) {
    if (next->context.overlap == Overlap::defer) {
      const auto end = std::find_if(next, program.end(), [&](const Instruction& instruction) {
        return instruction.context.defer_group != next->context.defer_group;
      });
      if (std::any_of(next, end, std::mem_fn(&Instruction::asynchronous))) {
        deferred.add({std::make_move_iterator(next), std::make_move_iterator(end)});
        next = end;
        continue;
      }
    }
    if (deferred.blocks(*next)) deferred.finish();
    output.push_back(std::move(*next++));
  }
  deferred.finish();
  program = std::move(output);
}

}  // namespace weft::detail
