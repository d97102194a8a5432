#include "weft/runtime/program_builder.h"

#include <algorithm>
#include <utility>

#include "weft/runtime/scope_exit.h"

namespace weft::detail {

void ProgramBuilder::append(Instruction instruction) {
  if (diverted_) return diverted_->push_back(std::move(instruction));
  if (conflicts_with_held(instruction)) {
    if (!instruction.is_point_to_point()) return hold(std::move(instruction), 0);
    release_all();
  }
  program_.push_back(std::move(instruction));
}

void ProgramBuilder::insert(size_t position, const std::function<void()>& body) {
  Program collected = collect(body);
  std::ranges::move(collected, std::inserter(program_, program_.begin() + static_cast<ptrdiff_t>(position)));
}

void ProgramBuilder::append_draft(uint64_t draft, const std::function<void()>& body) {
  for (Instruction& instruction : collect(body)) hold(std::move(instruction), draft);
}

void ProgramBuilder::replace_draft(uint64_t draft, const Allocation* result, const std::function<void()>& body) {
  Program replacement = collect(body);
  const auto first = std::ranges::find(held_, draft, &Held::draft);
  const auto last = std::find_if(first, held_.end(), [&](const Held& held) { return held.draft != draft; });
  const auto must_follow_held = [&](const Instruction& instruction) {
    return conflicts_with_held(instruction, result);
  };
  if (first == last || std::ranges::any_of(replacement, must_follow_held)) {
    release_all();
  } else {
    for (auto held = first; held != last; ++held) count_uses(held->instruction, -1);
    held_.erase(first, last);
  }
  std::ranges::move(replacement, std::back_inserter(program_));
  while (!held_.empty() && held_.front().draft == 0) release_first();
}

Program ProgramBuilder::finish() {
  release_all();
  return std::move(program_);
}

Program ProgramBuilder::collect(const std::function<void()>& body) {
  Program collected;
  const ScopeExit resume([&, outer = std::exchange(diverted_, &collected)] { diverted_ = outer; });
  body();
  return collected;
}

void ProgramBuilder::hold(Instruction instruction, uint64_t draft) {
  count_uses(instruction, 1);
  held_.push_back({std::move(instruction), draft});
}

void ProgramBuilder::count_uses(const Instruction& instruction, int64_t change) {
  for (const Use& use : instruction.uses) {
    if (!use.allocation) continue;
    Holds& holds = holds_[use.allocation.get()];
    (use.writes() ? holds.writes : holds.reads) += change;
    if (holds.reads + holds.writes == 0) holds_.erase(use.allocation.get());
  }
}

bool ProgramBuilder::conflicts_with_held(const Instruction& instruction, const Allocation* ignored) const {
  return !held_.empty() && std::ranges::any_of(instruction.uses, [&](const Use& use) {
    const auto found = holds_.find(use.allocation.get());
    return found != holds_.end() && found->first != ignored && (use.writes() || found->second.writes > 0);
  });
}

void ProgramBuilder::release_first() {
  count_uses(held_.front().instruction, -1);
  program_.push_back(std::move(held_.front().instruction));
  held_.pop_front();
}

void ProgramBuilder::release_all() {
  while (!held_.empty()) release_first();
}

}  // namespace weft::detail
