#include "weft/runtime/verifier.h"

#include <algorithm>
#include <map>

#include "weft/runtime/error.h"
#include "weft/runtime/extent.h"
#include "weft/runtime/hash.h"

namespace weft::detail {
namespace {

template <class... Args>
[[noreturn]] void refuse(fmt::format_string<const Args&...> problem, const Args&... args) {
  fail("the recorded program is not safe to run: {}. This is a fault in weft, so please report it.",
       fmt::format(problem, args...));
}

/// For each run of bytes in one allocation, a hash of the writes that made its contents.
class WriteHistory {
 public:
  uint64_t read(const Extent& extent) const {
    uint64_t hash = 0;
    auto run = std::prev(runs_.upper_bound(extent.begin));
    for (; run != runs_.end() && run->first < extent.end; ++run) hash = hash_combine(hash, run->second);
    return hash;
  }

  void write(const Extent& extent, uint64_t id) {
    // A write may leave some of the old contents, because it accumulates or has a stride.
    const uint64_t hash = hash_combine(read(extent), id);
    runs_.try_emplace(extent.end, std::prev(runs_.upper_bound(extent.end))->second);
    runs_.erase(runs_.lower_bound(extent.begin), runs_.find(extent.end));
    runs_.emplace(extent.begin, hash);
  }

  bool was_written() const { return runs_.size() > 1; }

  uint64_t read_all() const {
    uint64_t hash = 0;
    for (const auto& [begin, writes] : runs_) hash = hash_combine(hash, writes);
    return hash;
  }

 private:
  std::map<size_t, uint64_t> runs_{{0, 0}};  ///< By their first bytes. Each lasts until the next begins.
};

/// The collectives between their starts and their waits, and the memory that they have to themselves.
class InFlight {
 public:
  void visit(const Instruction& instruction) {
    if (instruction.phase == Instruction::Phase::wait) return finish(instruction);
    for (const Use& use : instruction.uses) check_left_alone(instruction, use);
    if (!instruction.asynchronous()) return;
    if (calls_.contains(instruction.action.collective.get())) {
      refuse("`{}` begins while the same call is still in flight", to_string(instruction));
    }
    if (instruction.phase != Instruction::Phase::start) return;
    calls_.emplace(instruction.action.collective.get(), &instruction);
    for (const Use& use : instruction.uses) {
      if (use.allocation)
        (use.writes() ? outputs_ : inputs_)[use.allocation.get()].push_back({Extent(use), &instruction});
    }
  }

  void check_none_left() const {
    if (!calls_.empty()) refuse("`{}` has no wait", to_string(*calls_.begin()->second));
  }

 private:
  struct Claim {
    Extent extent;
    const Instruction* start;
  };
  using Claims = std::unordered_map<const Allocation*, std::vector<Claim>>;

  void check_left_alone(const Instruction& instruction, const Use& use) const {
    for (const Claims* claims : {&outputs_, &inputs_}) {
      const auto found = claims->find(use.allocation.get());
      if (found == claims->end() || (claims == &inputs_ && !use.writes())) continue;
      for (const auto& [extent, start] : found->second) {
        if (!extent.overlaps(Extent(use))) continue;
        refuse("`{}` {} its operand \"{}\" while `{}` is still using that memory", to_string(instruction),
               use.writes() ? "writes" : "reads", use.role, to_string(*start));
      }
    }
  }

  void finish(const Instruction& wait) {
    const auto call = calls_.extract(wait.action.collective.get());
    if (call.empty() || call.mapped()->id != wait.id) refuse("`{}` has no start", to_string(wait));
    for (const Use& use : call.mapped()->uses) {
      Claims& claims = use.writes() ? outputs_ : inputs_;
      const auto found = claims.find(use.allocation.get());
      if (found == claims.end()) continue;
      std::erase_if(found->second, [&](const Claim& claim) { return claim.start == call.mapped(); });
      if (found->second.empty()) claims.erase(found);
    }
  }

  std::unordered_map<const CollectiveCall*, const Instruction*> calls_;
  Claims inputs_, outputs_;
};

}  // namespace

Verifier::Verifier(const Program& recorded) : recorded_(trace(recorded)) {}

Verifier::Dataflow Verifier::trace(const Program& program) {
  Dataflow flow;
  std::unordered_map<const Allocation*, WriteHistory> histories;
  for (const Instruction& instruction : program) {
    // A collective's reads and writes count at its start. Nothing else may touch that memory until its wait.
    if (instruction.phase == Instruction::Phase::wait) continue;
    if (!flow.first.emplace(instruction.id, flow.seen.size()).second) {
      refuse("`{}` appears twice", to_string(instruction));
    }
    for (const Use& use : instruction.uses) {
      const bool reads = use.allocation && use.access != Access::write && !Extent(use).empty();
      flow.seen.push_back(reads ? histories[use.allocation.get()].read(Extent(use)) : 0);
    }
    for (const Use& use : instruction.uses) {
      if (use.writes() && !Extent(use).empty()) histories[use.allocation.get()].write(Extent(use), instruction.id);
    }
    if (instruction.is_point_to_point() || std::ranges::none_of(instruction.uses, &Use::writes)) ++flow.effects;
  }
  for (const auto& [allocation, history] : histories) {
    if (!allocation->in_arena() && history.was_written()) flow.results.emplace(allocation, history.read_all());
  }
  return flow;
}

void Verifier::check(const Program& optimized) const {
  InFlight in_flight;
  for (const Instruction& instruction : optimized) in_flight.visit(instruction);
  in_flight.check_none_left();

  const Dataflow flow = trace(optimized);
  for (const Instruction& instruction : optimized) {
    const auto before = recorded_.first.find(instruction.id);
    if (before == recorded_.first.end()) refuse("`{}` was never recorded", to_string(instruction));
    const size_t after = flow.first.at(instruction.id);
    for (size_t i = 0; i < instruction.uses.size(); ++i) {
      if (flow.seen[after + i] == recorded_.seen[before->second + i]) continue;
      refuse("`{}` would read other values in its operand \"{}\" than it did as recorded", to_string(instruction),
             instruction.uses[i].role);
    }
  }
  if (flow.results != recorded_.results) refuse("it would leave other results than it did as recorded");
  if (flow.effects != recorded_.effects) refuse("a send, a receive or another instruction with an effect is missing");
}

}  // namespace weft::detail
