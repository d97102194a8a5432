#include "weft/runtime/passes.h"

#include <algorithm>
#include <deque>
#include <ranges>
#include <unordered_map>
#include <unordered_set>
#include <utility>

namespace weft {
namespace {

using Phase = Instruction::Phase;

/// Turns `instruction` into its wait, and returns its start.
Instruction split_off_start(Instruction& instruction) {
  Instruction start = instruction;
  start.phase = Phase::start;
  instruction.phase = Phase::wait;
  return start;
}

bool is_between_temporaries(const Instruction& instruction) {
  return instruction.context.overlap == Overlap::none && !instruction.action.message &&
         std::ranges::all_of(instruction.uses,
                             [](const Use& use) { return use.allocation && use.allocation->in_arena(); });
}

/// Deferred batches that have begun and not finished, oldest first.
class Backlog {
 public:
  explicit Backlog(Program& output) : output_(output) {}

  void add(std::deque<Instruction> batch) {
    batches_.push_back(std::move(batch));
    advance();
  }

  void finish() {
    while (!batches_.empty()) advance();
  }

  bool blocks(const Instruction& instruction) const {
    return std::ranges::any_of(batches_, [&](const auto& batch) {
      return std::ranges::any_of(batch,
                                 [&](const Instruction& waiting) { return conflict(waiting.uses, instruction.uses); });
    });
  }

 private:
  /// Takes every batch as far as the start of its next collective.
  void advance() {
    for (auto& batch : batches_) {
      while (!batch.empty() && (!batch.front().asynchronous() || batch.front().phase != Phase::whole)) {
        output_.push_back(std::move(batch.front()));
        batch.pop_front();
      }
      if (!batch.empty()) output_.push_back(split_off_start(batch.front()));
    }
    std::erase_if(batches_, [](const auto& batch) { return batch.empty(); });
  }

  Program& output_;
  std::vector<std::deque<Instruction>> batches_;
};

}  // namespace

bool conflict(std::span<const Use> a, std::span<const Use> b) {
  return std::ranges::any_of(a, [&](const Use& x) {
    return x.allocation && std::ranges::any_of(b, [&](const Use& y) {
             return x.allocation == y.allocation && (x.access != Access::read || y.access != Access::read);
           });
  });
}

void remove_dead_code(Program& program) {
  std::unordered_set<const Allocation*> read_later;
  Program kept;
  for (Instruction& instruction : std::views::reverse(program)) {
    bool has_output = false, output_matters = false;
    for (const Use& use : instruction.uses) {
      if (!use.allocation || use.access == Access::read) continue;
      has_output = true;
      output_matters |= !use.allocation->in_arena() || read_later.contains(use.allocation.get());
    }
    if (has_output && !output_matters && !instruction.action.message) continue;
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
  std::unordered_map<const void*, size_t> lane_free_at;
  for (size_t i = 0; i < program.size(); ++i) {
    Instruction& instruction = program[i];
    const Overlap overlap = instruction.context.overlap;
    if (!instruction.asynchronous() || overlap == Overlap::defer) continue;
    // A prefetch never goes ahead of a collective that is needed sooner, which would have to queue behind it.
    const size_t after_previous = std::exchange(lane_free_at[instruction.action.lane], i + 1);
    if (overlap != Overlap::prefetch && !is_between_temporaries(instruction)) continue;
    const size_t earliest = overlap == Overlap::prefetch ? after_previous : 0;
    size_t place = i;
    while (place > earliest && !conflict(program[place - 1].uses, instruction.uses)) --place;
    const bool passes_a_product =
        std::any_of(&program[place], &instruction, [](const Instruction& passed) { return passed.action.flops; });
    if (overlap == Overlap::prefetch ? place < i : passes_a_product)
      starts_before[place].push_back(split_off_start(instruction));
  }
  Program output;
  for (size_t i = 0; i < program.size(); ++i) {
    std::ranges::move(starts_before[i], std::back_inserter(output));
    output.push_back(std::move(program[i]));
  }
  program = std::move(output);
}

void defer(Program& program) {
  Program output;
  Backlog backlog(output);
  for (auto next = program.begin(); next != program.end();) {
    if (next->context.overlap == Overlap::defer) {
      const auto end = std::find_if(next, program.end(), [&](const Instruction& instruction) {
        return instruction.context.batch != next->context.batch;
      });
      if (std::any_of(next, end, std::mem_fn(&Instruction::asynchronous))) {
        backlog.add({std::make_move_iterator(next), std::make_move_iterator(end)});
        next = end;
        continue;
      }
    }
    if (backlog.blocks(*next)) backlog.finish();
    output.push_back(std::move(*next++));
  }
  backlog.finish();
  program = std::move(output);
}

}  // namespace weft
